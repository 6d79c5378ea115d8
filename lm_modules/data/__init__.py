"""From files to batches. Each package imports only those before it.

    files       finds, downloads and recognises files, and keeps the cache. A new kind of path, such as a data set of
                the hub, becomes local files in `locate`, which `batches.corpus` calls in one place.
    tokenizers  opens tokenizers, and decides which one a command uses.
    examples    turns records into documents, and into examples with a loss mask.
    batches     caches the tokens, holds out splits, and draws rows. A new kind of sample, such as a prompt with
                further fields, is a class in `batches.rows` that `batches.loader.collate` makes a batch of.

`datamodule.TokenData` offers all of this to Lightning, and `earlier_data` has the rules for earlier checkpoints.
"""
