import json
import math
import pickle
import random

import pytest
import sentencepiece
import tokenizers

from lm_modules import TokenData
from lm_modules.data.examples import encoder
from lm_modules.data.tokenizers import from_record, open_tokenizer
from lm_modules.errors import UserError

from ..files import jsonl, scoring, served, tokens_of, write

TEXT = 'Café  au lait,\n\n\t"今天是美好的一天" 😀 . It \'s x = 1000\\n'
KINDS = ["char", "byte", "world", "bpe", "sentencepiece-bpe", "sentencepiece-unigram"]


@pytest.fixture(scope="module")
def specs(bpe_file, sentencepiece_files, manual, tmp_path_factory):
    table = json.dumps(dict(enumerate(sorted(set(manual + TEXT)))))
    paths = {"char": write(tmp_path_factory.mktemp("char") / "vocab.json", table), "bpe": bpe_file}
    paths |= {f"sentencepiece-{kind}": path for kind, path in sentencepiece_files.items()}
    return {kind: str(paths.get(kind, kind)) for kind in KINDS}


@pytest.fixture(scope="module", params=KINDS)
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def tokenizer(kind, specs):
    return open_tokenizer(specs[kind])


def test_text_survives_a_record_a_pickle_and_a_stream(kind, tokenizer):
    text = "the value of a class" if kind == "sentencepiece-unigram" else TEXT
    ids = tokenizer.encode(text)
    assert tokenizer.decode([*ids, 10**5]) == text
    assert from_record(json.loads(json.dumps(tokenizer.record()))).encode(text) == ids
    assert pickle.loads(pickle.dumps(tokenizer)).encode(text) == ids
    assert "".join(tokenizer.stream(iter(ids))) == " " * kind.startswith("sentencepiece") + text


def test_a_text_split_into_chunks_gives_the_tokens_of_the_whole(tokenizer, manual, monkeypatch):
    monkeypatch.setattr(encoder, "CHUNK_CHARS", 400)
    rng = random.Random(0)
    odd = [TEXT, " " * 700, "\n" * 9, "=" * 900, "1000" * 200, "今天是美好的一天" * 90]
    text = "".join(manual[i * 1500 : (i + 1) * 1500] + rng.choice(odd) for i in range(24))
    cut = list(encoder.split_text([text[i : i + 777] for i in range(0, len(text), 777)], tokenizer))
    assert len(cut) > 40 and "".join(piece[chars:] for piece, chars, _ in cut) == text
    assert [token for piece, _, skip in cut for token in tokenizer.encode(piece)[skip:]] == tokenizer.encode(text)


def test_a_corpus_has_the_libraries_own_tokens(specs, manual, tmp_path):
    manual = manual[:30_000]  # Several chunks.
    text, documents = write(tmp_path / "a.txt", manual), [manual, "short", TEXT]
    records = write(tmp_path / "a.jsonl", jsonl({"text": document} for document in documents))
    bpe = tokenizers.Tokenizer.from_file(specs["bpe"])
    assert tokens_of(text, tokenizer=specs["bpe"]) == bpe.encode(manual).ids
    assert tokens_of([text, text], tokenizer=specs["bpe"]) == bpe.encode(f"{manual}<|endoftext|>{manual}").ids
    llama = sentencepiece.SentencePieceProcessor(specs["sentencepiece-bpe"])
    expected = sum(llama.encode(documents, add_bos=True, add_eos=True), [])
    assert tokens_of(records, tokenizer=specs["sentencepiece-bpe"]) == expected


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_bits_per_byte_count_the_text_whatever_the_tokenizer(kind, specs, manual, tmp_path, name):
    documents = ["a " + manual[:9000], TEXT * 20]
    content = jsonl({"text": text} for text in documents) if name == "a.jsonl" else "".join(documents)
    data = scoring(write(tmp_path / name, content), tokenizer=specs[kind])
    bits = len(served(data.val_dataloader())) - 1
    metrics, text = data.derived_metrics({"test/loss": math.log(2)}), "".join(documents)
    assert bits / metrics["test/bpb"] == pytest.approx(len(text.encode()), abs=2.5)  # Less the first token.
    assert bits / metrics["test/bpc"] == pytest.approx(len(text.encode() if kind == "byte" else text), abs=2.5)


def test_bits_per_byte_of_a_split_count_its_own_bytes(tmp_path):
    data = TokenData(write(tmp_path / "a.txt", "a" * 900 + "今" * 100), ctx_len=8)
    metrics = data.derived_metrics({"train/loss": math.log(2), "val/loss": math.log(2)})
    assert metrics == pytest.approx({"train/bpb": 1, "train/bpc": 1, "val/bpb": 1 / 3, "val/bpc": 1})


@pytest.mark.slow
def test_auto_tokenizer_loads_what_is_saved(kind, tokenizer, manual, tmp_path):
    from transformers import AutoTokenizer

    tokenizer.save_pretrained(tmp_path)
    loaded = AutoTokenizer.from_pretrained(tmp_path)
    for text in (TEXT, " leading and trailing ", "\nline\n", manual[:20_000]):
        assert loaded(text).input_ids == tokenizer.start_ids + tokenizer.encode(text)
    ids = tokenizer.encode("the value of a class" if kind == "sentencepiece-unigram" else TEXT)
    assert (loaded.decode(ids), loaded.eos_token_id) == (tokenizer.decode(ids), tokenizer.eos_id)
    again = open_tokenizer(str(tmp_path))
    assert again.agrees_with(tokenizer) and again.start_ids == tokenizer.start_ids


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M", "google-t5/t5-small"])
def test_hub_tokenizers(name, hub, manual, tmp_path, capsys):
    from transformers import AutoTokenizer

    folder, manual = hub(name), manual[:30_000]  # Several chunks.
    reference = AutoTokenizer.from_pretrained(folder)
    capsys.readouterr()
    data = scoring(write(tmp_path / "a.txt", manual + TEXT), tokenizer=name)
    assert "Fetching" not in capsys.readouterr().err
    # transformers rebuilds a tokenizer by its class, and so loses SmolLM2's splitting of digits. The file has it.
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    assert served(data.val_dataloader()) == backend.encode(manual + TEXT, add_special_tokens=False).ids
    assert (data.vocab_size, data.tokenizer.eos_id) == (len(reference), reference.eos_token_id)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16le"])
def test_rwkv_lm_vocabularies(tmp_path, encoding):
    table = json.dumps({"1": "今", "0": "\n", "2": "a"}, ensure_ascii=False).encode(encoding)
    assert open_tokenizer(str(write(tmp_path / "vocab.json", table))).encode("a今\n") == [2, 1, 0]


def test_a_pair_of_vocabulary_and_merges(bpe_file, tmp_path):
    backend = tokenizers.Tokenizer.from_file(str(bpe_file))
    backend.model.save(str(tmp_path))
    tokenizer = open_tokenizer(str(tmp_path))
    assert (tokenizer.encode(TEXT), tokenizer.eos_id) == (backend.encode(TEXT).ids, 0)


def test_a_saved_truncation_is_not_applied(bpe_file, manual, tmp_path):
    backend = tokenizers.Tokenizer.from_file(str(bpe_file))
    expected = backend.encode(manual[:2000]).ids
    backend.enable_truncation(8)
    assert open_tokenizer(str(write(tmp_path / "t.json", backend.to_str()))).encode(manual[:2000]) == expected


@pytest.mark.parametrize("content", ["", "words", '{"0": "a", "2": "b"}', '{"model": {}}', '{"0": ', b"\x80\x04"])
def test_a_file_that_is_no_tokenizer(tmp_path, content):
    with pytest.raises(UserError, match="thing"):
        open_tokenizer(str(write(tmp_path / "thing", content)))


def test_added_tokens_take_the_next_ids_and_are_kept(kind, tokenizer, tmp_path):
    size, extended = tokenizer.vocab_size, tokenizer.with_tokens(["<a>", "<a>b"]).with_tokens(["<a>", "<c>"])
    ids = extended.encode("the<a>b<c><a>")
    assert ids == [*tokenizer.encode("the"), size + 1, size + 2, size] and extended.vocab_size == size + 3
    assert extended.decode(ids).strip() == "the<a>b<c><a>" and extended.agrees_with(tokenizer)
    assert extended.with_tokens(["<c>"]).record() == extended.record()
    assert from_record(json.loads(json.dumps(extended.record()))).encode("the<a>b<c><a>") == ids
    if kind != "world":  # Its conversion takes seconds.
        assert extended.to_huggingface()[0].encode("the<a>b<c><a>", add_special_tokens=False).ids == ids
