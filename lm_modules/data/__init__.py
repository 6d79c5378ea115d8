"""From files to batches: readers, tokenizers, sampling and the DataModule."""
