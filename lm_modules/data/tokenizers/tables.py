"""Character tables as RWKV-LM and nanoGPT save them."""

import pickle
from pathlib import Path
from typing import Any

from ...errors import UserError


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and no code is loaded from data")


def read_meta(path: Path) -> dict[str, Any]:
    """nanoGPT's `meta.pkl`."""
    try:
        with path.open("rb") as file:
            meta = _PlainUnpickler(file).load()
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise UserError(f"{path} is not a plain dict of vocab_size, itos and stoi: {error}.") from None
    if not isinstance(meta, dict) or not isinstance(meta.get("vocab_size", 0), int):
        raise UserError(f"{path} is not a plain dict of vocab_size, itos and stoi.")
    return meta
