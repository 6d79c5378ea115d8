"""The files of a transformers tokenizer."""

import json
from pathlib import Path
from typing import Any


def byte_alphabet() -> list[str]:
    """The printable character that stands for each byte in a byte-level `tokenizer.json`."""
    spare = iter(range(256, 512))
    return [chr(value if 32 < value < 127 or (value > 160 and value != 173) else next(spare)) for value in range(256)]


def save_backend(backend: Any, config: dict[str, Any], folder: str | Path) -> None:
    """Save a `tokenizers.Tokenizer` under the generic class, which takes `tokenizer.json` as it is."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(backend.to_str(), "utf-8")
    config = {
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
        **{key: value for key, value in config.items() if key != "auto_map"},
        "tokenizer_class": "PreTrainedTokenizerFast",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2), "utf-8")
