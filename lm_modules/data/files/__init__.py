"""Find, download and decompress files, and read their text, records or token ids. This layer knows no tokenizer."""
