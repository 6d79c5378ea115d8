"""Open weights in any supported format, and export them.

`loading.open_weights` is the one way in. It resolves a name to a local path (`resolve`, `hub`), recognises the format
(`single_file`, `hf_folder`, `peft_adapter`), and returns a `checkpoint.LoadedCheckpoint`, which builds the model.
`export` is the way out. What differs between architectures is in each one's `Converter`.
"""
