import io
from pydoc_data.topics import topics

import pytest


@pytest.fixture(scope="session")
def manual():
    """Some real prose."""
    return "\n".join(topics[name] for name in sorted(topics))[:150_000]


@pytest.fixture(scope="session")
def bpe_file(manual, tmp_path_factory):
    """A byte-level tokenizer.json like GPT-2's, with the tokens of a chat format."""
    from tokenizers import ByteLevelBPETokenizer

    tokenizer, path = ByteLevelBPETokenizer(), tmp_path_factory.mktemp("bpe") / "tokenizer.json"
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    tokenizer.train_from_iterator([manual], vocab_size=700, special_tokens=special, show_progress=False)
    tokenizer.save(str(path))
    return path


@pytest.fixture(scope="session")
def sentencepiece_files(manual, tmp_path_factory):
    """A lossless BPE model with LLaMA's options, and a unigram model that normalises text as T5's does."""
    import sentencepiece

    llama = {"byte_fallback": True, "normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    files = {}
    for kind, options in {"bpe": llama, "unigram": {"bos_id": -1}}.items():
        model, lines = io.BytesIO(), iter(manual[:50_000].splitlines())
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=lines, model_writer=model, vocab_size=600, model_type=kind, minloglevel=2, **options
        )
        files[kind] = tmp_path_factory.mktemp(kind) / "tokenizer.model"
        files[kind].write_bytes(model.getvalue())
    return files
