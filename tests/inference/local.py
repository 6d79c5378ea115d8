"""A tiny chat model in a transformers folder, scripted sampling, and local lm-eval tasks."""

import json
import random
from functools import cache

import torch
import yaml

from lm_modules.inference import generation
from tests.weights import tiny

WORDS = ["the", "quick", "brown", "fox", "jumps", "over", "a", "lazy", "dog", "café", "and", "sleeps"]
START, END, TURN, OVER = range(4)
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}<over>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
NETWORKS = {
    **{f"rwkv{version}": ("rwkv", {"version": version, "head_size": 16}) for version in (5, 6, 7)},
    "rwkv4": ("rwkv", {"version": 4}),
    "rwkv4-head_qk": ("rwkv", {"version": 4, "head_qk": 8}),
    **{kind: (kind, {}) for kind in ("llama", "nanogpt", "hf-gptj")},
}


def network(name, **changes):
    kind, settings = NETWORKS[name]
    return tiny.ours(kind, **settings | changes)


def sentence(choose, count):
    return " ".join(choose(WORDS) for _ in range(count))


@cache
def bpe_tokenizer():
    """A byte-level BPE of `WORDS`, which adds BOS."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special, alphabet = ["<s>", "</s>", "<turn>", "<over>"], pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=290, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([sentence(random.Random(0).choice, 200)], trainer)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", START)])
    return backend


def save_chat_model(folder, kind="llama", template=TEMPLATE, positions=128, **generation):
    """A transformers folder. Its chat template ends a turn with a token that is not EOS."""
    backend = bpe_tokenizer()
    limit = {"n_positions" if kind.startswith("gpt") else "max_position_embeddings": positions}
    tiny.theirs(kind, vocab_size=backend.get_vocab_size(), **limit).save_pretrained(folder)
    backend.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": template}))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": END} | generation))
    return folder


def script(monkeypatch, tokens):
    """Have these tokens sampled, in turn, whatever the logits. Returns those that are left."""
    left = list(tokens)
    monkeypatch.setattr(
        generation, "sample", lambda *_: None if (token := left.pop(0)) is None else torch.tensor([token])
    )
    return left


def watch(model):
    """A list that gains the tokens [rows, time] of each pass through the model."""
    passes = []
    model.network.register_forward_pre_hook(lambda _, args: passes.append(args[0].tolist()))
    return passes


def write_tasks(folder, records=6):
    """A task of each type of request. Some texts are longer than a tiny model's window."""
    folder.mkdir(parents=True, exist_ok=True)
    numbers = random.Random(1)
    rows = [
        {
            "text": sentence(numbers.choice, numbers.randint(2, 9)),
            "long": sentence(numbers.choice, numbers.randint(20, 90)),
            "choices": [sentence(numbers.choice, count) for count in (1, 1, 2, 4)],
            "label": numbers.randrange(4),
        }
        for _ in range(records)
    ]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = {"data_files": {"test": str(folder / "rows.jsonl")}, "cache_dir": str(folder / "cache")}
    answer = "{{choices[label]}}"
    tasks = {
        "last_word": {"output_type": "loglikelihood", "doc_to_text": "{{long}}", "doc_to_target": " " + answer},
        "choice": {"output_type": "multiple_choice", "doc_to_text": "{{text}}", "doc_to_choice": "choices"},
        "rolling": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "{{long}}"},
        "writing": {
            "output_type": "generate_until",
            "doc_to_text": "{{text}}",
            "doc_to_target": answer,
            "generation_kwargs": {"until": ["o", "\n\n"], "max_gen_toks": 7, "do_sample": False},
        },
    }
    metrics = {
        "last_word": ["perplexity", "acc"],
        "choice": ["acc", "acc_norm"],
        "rolling": ["bits_per_byte"],
        "writing": ["exact_match"],
    }
    for name, own in tasks.items():
        common = {"dataset_path": "json", "dataset_kwargs": data, "test_split": "test", "fewshot_split": "test"}
        task = {"task": name, "doc_to_target": "label"} | common | own
        task["metric_list"] = [{"metric": metric} for metric in metrics[name]]
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(task))
    return folder
