"""A file that version 0.3.0 decoded gives the same fingerprint and cache entry, so its runs resume."""

import pytest

from lm_modules import TokenData
from lm_modules.data.files.cache import cache_folder
from tests.data.files import write
from tests.harness import cli

pytestmark = pytest.mark.filterwarnings("ignore:.*has no byte-order mark")

TEXT = "今天 café, a line.\r\n" * 40
FILES = {
    "utf-16 with a mark": ("a.txt", ("\ufeff" + TEXT).encode("utf-16le"), {}),
    "utf-16le": ("a.txt", TEXT.encode("utf-16le"), {}),
    "utf-16be": ("a.txt", TEXT.encode("utf-16be"), {}),
    "utf-16le as bytes": ("a.txt", TEXT.encode("utf-16le"), {"tokenizer": "byte"}),
    "utf-16le in reading 1": ("a.txt", TEXT.encode("utf-16le"), {"reading": 1}),
    "utf-32 with a mark": ("a.txt", ("\ufeff" + TEXT).encode("utf-32be"), {}),
    "gbk": ("a.txt", TEXT.encode("gbk"), {"encoding": "gbk"}),
    "a csv in utf-16le": ("a.csv", ("text\r\n" + TEXT.replace(",", "")).encode("utf-16le"), {}),
    "an array with a last comma": ("a.json", "[" + '{"text": "a line"},\n' * 40 + "]", {}),
}
# What that version gave: `TokenData.fingerprint`, and the name of the tokens' folder in the cache.
STORED = {
    "utf-16 with a mark": ("19d8b64ee0fefbf7", "172b3802fbee29649107805d337b5df5"),
    "utf-16le": ("19d8b64ee0fefbf7", "311ae87ddb1315308c63dc0faab0ddb6"),
    "utf-16be": ("19d8b64ee0fefbf7", "8be465ef5c13b3366b7dc228c9139f3b"),
    "utf-16le as bytes": ("ddbece7e9db78fb3", "40cabb492f6631562188e978c6bea2bf"),
    "utf-16le in reading 1": ("19d8b64ee0fefbf7", "311ae87ddb1315308c63dc0faab0ddb6"),
    "utf-32 with a mark": ("19d8b64ee0fefbf7", "a8e7d5d0db878ee7b4ebf93d137c065e"),
    "gbk": ("19d8b64ee0fefbf7", "c4540f1367a3560bf487396b457bc2a6"),
    "a csv in utf-16le": ("64abfd53971c3a69", "fdeb28a4f1c34242e26ef21f22a1b471"),
    "an array with a last comma": ("84b83fa148dface0", "4858dc8f69355dd50c66bf676c2cb338"),
}


@pytest.mark.parametrize("case", FILES)
def test_the_fingerprint_and_the_cache_key_are_the_stored_ones(tmp_path, monkeypatch, case):
    monkeypatch.setenv("LM_MODULES_CACHE", str(tmp_path / "cache"))
    name, content, settings = FILES[case]
    fingerprint = TokenData(write(tmp_path / name, content), ctx_len=8, **settings).fingerprint
    [tokens] = cache_folder().glob("tokens/*/tokens")
    assert (fingerprint, tokens.parent.name) == STORED[case]


def test_a_new_bpe_sees_a_text_cut_at_each_mebibyte_of_the_file(tmp_path):
    """Cutting after so many characters, or between words, would give a stored run another vocabulary."""
    path = write(tmp_path / "a.txt", ("é" * 1000 + "\r\n") * 523 + "\n" * 1524 + "straddling")
    with pytest.warns(UserWarning, match="only enough different words"):
        tokenizer = TokenData(path, tokenizer="bpe:400", val_fraction=0).tokenizer
    assert [tokenizer.decode([index]) for index in tokenizer.encode("straddling")] == ["stradd", "ling"]


def test_a_run_on_utf16_without_a_mark_resumes_with_or_without_the_setting(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path / "a.txt", TEXT.encode("utf-16le")).parent)
    command = ["fit", "--config=nanogpt.yaml", "--data.path=a.txt", "--n_layer=1", "--n_embd=16", "--ctx_len=8"]
    command += ["--loss_plot=null"]
    cli(*command, "--trainer.max_steps=1")
    assert "Resuming from" in cli(*command, "--trainer.max_steps=2", "--data.encoding=utf-16le").out
    assert "Resuming from" in cli(*command, "--trainer.max_steps=3").out
