"""LoRA on examples of long-tailed lengths: scored tokens a second with `data.pack`, with peft, and with TRL.

python benchmarks/packing.py [--layers 6] [--examples 32] [--rounds 3]

The model has SmolLM2-135M's blocks, and as large a share of its vocabulary as of its 30 layers, so the head keeps its
part of the work. In each round every contender makes one pass over the same examples, in float32.
"""

import argparse
import json
import logging
import math
import os
import random
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import datasets
import peft
import pytorch_lightning
import tokenizers
import torch
import transformers
import trl
from torch.nn.utils.rnn import pad_sequence

sys.path.insert(0, str(Path(__file__).parent.parent))

from lm_modules import LLaMA, TokenData

CONTEXT, BATCH, RANK = 512, 4, 8
Pass = Callable[[], float]  # Trains on every example once, and returns the seconds that took.
Example = dict[str, list[int]]


class Clock(pytorch_lightning.Callback, transformers.TrainerCallback):
    """Times the loop of either trainer, without its setup."""

    def on_train_start(self, *_: Any, **__: Any) -> None:
        self.start = time.perf_counter()

    on_train_begin = on_train_start

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.seconds = time.perf_counter() - self.start


def make_examples(count: int, vocab_size: int) -> list[Example]:
    """Log-normal lengths from 20 to 500 tokens with a median of 80. As in Alpaca, three quarters are the answer."""
    generator, spread = random.Random(0), statistics.NormalDist(0, 0.85)
    lengths = [min(500, max(20, round(80 * math.exp(spread.inv_cdf((i + 0.5) / count))))) for i in range(count)]
    generator.shuffle(lengths)
    return [
        {
            "input_ids": [*generator.choices(range(1, vocab_size), k=length - 1), 0],
            "completion_mask": [int(place >= length // 4) for place in range(length)],
        }
        for length in lengths
    ]


def write_files(folder: Path, examples: list[Example], vocab_size: int) -> None:
    """Records and a tokenizer, with a word for each id, that give exactly these examples."""
    words = ["</s>", *(f"w{index}" for index in range(1, vocab_size))]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "w1"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    with (folder / "examples.jsonl").open("w") as file:
        for example in examples:
            text = [f" {words[token]}" for token in example["input_ids"][:-1]]
            start = example["completion_mask"].index(1)
            print(json.dumps({"prompt": "".join(text[:start]), "completion": "".join(text[start:])}), file=file)


def ours(folder: Path, config: Any, scored: int) -> Pass:
    sizes = {"ctx_len": CONTEXT, "micro_bsz": 1, "val_fraction": 0}
    data = TokenData(folder / "examples.jsonl", tokenizer=folder / "tokenizer.json", pack=True, **sizes)
    data.epoch_steps = data.samples_per_pass
    assert sum(int((targets >= 0).sum()) for _, targets in data.train_dataloader()) == scored
    shape = {"n_embd": config.hidden_size, "n_head": 9, "n_kv_head": 3, "n_ffn": config.intermediate_size}
    model = LLaMA(
        vocab_size=config.vocab_size, n_layer=config.num_hidden_layers, tie_head=True, lora_rank=RANK, **shape
    )
    assert sum(weight.numel() for weight in model.parameters()) == peer(config).num_parameters()
    off = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)

    def one_pass() -> float:
        settings: dict[str, Any] = {"accelerator": "cpu", "max_epochs": 1, "gradient_clip_val": 1.0, **off}
        pytorch_lightning.Trainer(callbacks=[clock := Clock()], **settings).fit(model, data)
        return clock.seconds

    return one_pass


def peer(config: Any) -> Any:
    return peft.get_peft_model(
        transformers.LlamaForCausalLM(config), peft.LoraConfig(r=RANK, target_modules="all-linear")
    )


def padded(config: Any, examples: list[Example]) -> Pass:
    """A bare loop, on batches that are padded to their longest example."""
    model, generator = peer(config).train(), random.Random(1)
    parameters = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=5e-4, fused=True)

    def one_pass() -> float:
        shuffled, start = generator.sample(examples, len(examples)), time.perf_counter()
        for first in range(0, len(shuffled), BATCH):
            batch = shuffled[first : first + BATCH]
            ids, scored = (pad_sequence([torch.tensor(row[key]) for row in batch], True) for key in batch[0])
            optimizer.zero_grad()
            model(ids, labels=ids.where(scored > 0, -100)).loss.backward()  # Padding on the right needs no mask.
            torch.nn.utils.clip_grad_norm_(parameters, 1.0)
            optimizer.step()
        return time.perf_counter() - start

    return one_pass


def sft(folder: Path, config: Any, examples: list[Example], **settings: Any) -> Pass:
    """SFTTrainer, without the defaults that slow a CPU: activation checkpointing and bfloat16."""
    settings |= {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "optim": "adamw_torch_fused"}
    settings |= {"save_strategy": "no", "logging_strategy": "no", "report_to": "none", "disable_tqdm": True}
    arguments = trl.SFTConfig(
        str(folder), num_train_epochs=1, max_length=CONTEXT, completion_only_loss=True, **settings
    )
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"), eos_token="</s>")
    dataset, clock = datasets.Dataset.from_list(examples), Clock()
    trainer = trl.SFTTrainer(peer(config), arguments, train_dataset=dataset, processing_class=tokenizer)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.add_callback(clock)

    def one_pass() -> float:
        trainer.train()
        return clock.seconds

    return one_pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in {"layers": 6, "examples": 32, "rounds": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    datasets.disable_progress_bars()
    shape = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    shape |= {"num_hidden_layers": options.layers, "vocab_size": 49_152 * options.layers // 30 // 64 * 64}
    config = transformers.LlamaConfig(**shape, tie_word_embeddings=True, use_cache=False)
    examples = make_examples(options.examples // BATCH * BATCH, config.vocab_size)
    scored, lengths = sum(sum(row["completion_mask"]) for row in examples), [len(row["input_ids"]) for row in examples]
    print(f"{len(examples)} examples of {min(lengths)} to {max(lengths)} tokens: {scored:,} of {sum(lengths):,} scored")

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["LM_MODULES_CACHE"] = str(folder / "cache")
        write_files(folder, examples, config.vocab_size)
        contenders = {
            "ours, packed": ours(folder, config, scored),
            "transformers with peft, padded": padded(config, examples),
            "TRL, packed": sft(folder, config, examples, per_device_train_batch_size=1, packing=True),
            "TRL, batches of one": sft(
                folder, config, examples, per_device_train_batch_size=1, gradient_accumulation_steps=BATCH
            ),
            "TRL, grouped by length": sft(
                folder, config, examples, per_device_train_batch_size=BATCH, train_sampling_strategy="group_by_length"
            ),
        }
        contenders["ours, packed"]()  # Loads the kernels.
        seconds: dict[str, list[float]] = {name: [] for name in contenders}
        for index in range(options.rounds):
            for name in list(contenders)[:: -1 if index % 2 else 1]:
                seconds[name].append(contenders[name]())
    for name, taken in seconds.items():
        ratios = [theirs / own for theirs, own in zip(taken, seconds["ours, packed"], strict=True)]
        print(
            f"{name:<32}{scored / statistics.median(taken):>7,.0f} scored tokens/s; ours is "
            f"{statistics.median(ratios):.2f}x that ({min(ratios):.2f} to {max(ratios):.2f})"
        )


if __name__ == "__main__":
    main()
