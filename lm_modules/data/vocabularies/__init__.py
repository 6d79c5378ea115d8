"""One file for each kind of tokenizer."""
