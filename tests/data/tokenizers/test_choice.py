"""Which tokenizer a command uses."""

import numpy as np
import pytest

from lm_modules import TokenData
from lm_modules.data.tokenizers import from_record
from lm_modules.data.tokenizers.choice import WeightsVocabulary, choose_tokenizer
from lm_modules.errors import UserError
from tests.harness import cli

from ..files import jsonl, served, write, write_numpy

BYTE, WORLD, CHARS = {"kind": "byte"}, {"kind": "world"}, {"kind": "char", "chars": "abc"}


@pytest.mark.parametrize(
    ("name", "weights", "record", "is_guess"),
    [
        (None, WeightsVocabulary(CHARS, 64), CHARS, False),
        (None, WeightsVocabulary(None, 256), None, False),
        (None, WeightsVocabulary(None, 65536, WORLD), WORLD, True),
        (None, WeightsVocabulary(BYTE, 65536, WORLD), BYTE, False),
        ("byte", WeightsVocabulary(None, 65536, WORLD), BYTE, False),
        ("BYTE", WeightsVocabulary(BYTE, 256), BYTE, False),
    ],
)
def test_the_name_comes_first_then_the_weights_own_and_then_the_guess(name, weights, record, is_guess):
    choice = choose_tokenizer(name, weights)
    assert (choice.record, "World" in choice.note) == (record, is_guess)
    assert name or weights.default_record == record


@pytest.mark.parametrize(
    ("name", "weights", "message"),
    [
        (None, WeightsVocabulary(None, 256), "carry no tokenizer. Set --tokenizer.*probably byte"),
        ("byte", WeightsVocabulary(CHARS, 256), r"other text in --tokenizer \(byte\).*Leave --tokenizer out"),
        ("byte", WeightsVocabulary(None, 65), "256 ids in --tokenizer .* 65 in the weights"),
        ("char", WeightsVocabulary(CHARS, 3), "made from a corpus"),
        ("bpe:300", WeightsVocabulary(None, 300), "trained on a corpus"),
    ],
)
def test_what_is_refused_without_a_corpus(name, weights, message):
    with pytest.raises(UserError, match=message):
        choose_tokenizer(name, weights, required=True)


def from_weights(path, record, vocab_size, guess=None, **settings):
    weights = WeightsVocabulary(record, vocab_size, guess)
    data = TokenData.for_command({"path": path, "ctx_len": 2} | settings, weights=weights)
    data.open()
    return data


@pytest.mark.parametrize("setting", [None, "char"])
def test_pretrained_weights_and_a_text_never_make_a_new_table(tmp_path, setting):
    path, record = write(tmp_path / "a.txt", "cab\ncabbab"), {"kind": "char", "chars": "zcba\n"}
    data = from_weights(path, record, 64, tokenizer=setting, val_fraction=0.3)
    assert (data.tokenizer_record, data.vocab_size, served(data.val_dataloader())) == (record, 64, [2, 3, 2])
    with pytest.raises(UserError, match="Set data.tokenizer.*65,536 ids, that is probably world"):
        from_weights(path, None, 65536, tokenizer=setting)
    with pytest.raises(UserError, match=r"b.txt, line 2, has the character 'é' \(U\+00E9\)"):
        from_weights(write(tmp_path / "b.txt", "cab\nabé"), record, 64, tokenizer=setting)


def test_a_tokenizer_must_fit_the_weights(tmp_path):
    path = write(tmp_path / "a.txt", "cab\ncabbab")
    assert from_weights(path, None, 256, tokenizer="byte").tokenizer_record == {"kind": "byte"}
    with pytest.raises(UserError, match="256 ids .* 65 in the weights"):
        from_weights(path, None, 65, tokenizer="byte")
    with pytest.raises(UserError, match="other text in data.tokenizer .* weights' tokenizer"):
        from_weights(path, {"kind": "world"}, 65536, tokenizer="byte")


def test_a_bpe_is_trained_on_the_training_split(manual, tmp_path):
    path = write(
        tmp_path / "a.jsonl", jsonl({"text": t} for t in [*manual[:40_000].split("\n\n"), *["zqzq " * 50] * 5])
    )
    data = TokenData(path, tokenizer="bpe:400", ctx_len=16, holdout="end")
    tokenizer = from_record(data.tokenizer_record)
    assert data.vocab_size == 400 and tokenizer.decode(tokenizer.encode("Café\t今天 😀")) == "Café\t今天 😀"
    assert [len(tokenizer.encode(word)) for word in (" the", "zqzq", "<|endoftext|>")] == [1, 4, 1]
    assert tokenizer.eos_id in served(data.val_dataloader())
    assert from_weights(path, data.tokenizer_record, 400, tokenizer="bpe:400").tokenizer_record == data.tokenizer_record
    with pytest.raises(UserError, match="bpe:400, a new vocabulary, and the weights"):
        from_weights(path, {"kind": "byte"}, 256, tokenizer="bpe:400")


@pytest.mark.parametrize("spec", ["bpe:", "bpe:256", "bpe:8k", "bpe:99999999999"])
def test_a_bpe_needs_a_size(spec, tmp_path):
    with pytest.raises(UserError, match="Give a size from 257"):
        TokenData(write(tmp_path / "a.txt", "words"), tokenizer=spec).open()


def test_the_guess_reads_text_and_leaves_token_files_their_own_tokenizer_or_none(tmp_path):
    text, ids = write(tmp_path / "a.txt", "some more words " * 9), write_numpy(tmp_path / "a.npy", np.arange(99))
    cli("prepare", text, "--tokenizer", "byte", "--out", tmp_path / "prepared")
    guessed = from_weights(text, None, 65536, WORLD)
    assert guessed.tokenizer_record == WORLD and "World" in guessed.tokenizer_note
    for path, record in (ids, None), ([text, tmp_path / "prepared"], BYTE):
        data = from_weights(path, None, 65536, WORLD)
        assert (data.tokenizer_record, data.vocab_size, data.tokenizer_note) == (record, 65536, "")
    with pytest.raises(UserError, match="Set data.tokenizer"):
        from_weights(text, None, 65536, WORLD, tokenizer="char")
