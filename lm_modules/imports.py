"""Keep another library from importing a package, or from giving advice, that our work does not need."""

import logging
import sys
import warnings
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


@contextmanager
def quiet(library: str) -> Iterator[None]:
    """In this context there are no warnings, and the library logs only errors."""
    logger = logging.getLogger(library)
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.setLevel(level)
