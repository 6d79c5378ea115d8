"""Find, fetch and decompress files, and read their text, records or tokens."""
