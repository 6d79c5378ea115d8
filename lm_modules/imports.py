"""Keep another library from importing a package that it does not need for our work."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def hidden_package(name: str) -> Iterator[None]:
    """In this context, Python takes the package as not installed."""
    modules: dict[str, Any] = sys.modules
    imported = modules.get(name)
    modules[name] = None
    try:
        yield
    finally:
        del modules[name]
        if imported is not None:
            modules[name] = imported
