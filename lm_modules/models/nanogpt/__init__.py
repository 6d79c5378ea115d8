"""nanoGPT: the GPT-2 architecture."""
