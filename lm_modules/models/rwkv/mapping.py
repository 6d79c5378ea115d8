# ruff: noqa: ANN001, ANN201, ANN202
from .convert import UNUSED_IN_V7, RWKVConverter  # SHIM

UNUSED7 = UNUSED_IN_V7  # SHIM


def _plain(tensors):
    return {name.removeprefix("_forward_module."): tensor for name, tensor in tensors.items()}


def recognises(tensors):  # SHIM
    return RWKVConverter().recognizes(_plain(tensors))


def read_settings(tensors):  # SHIM
    return {key: x for key, x in RWKVConverter().from_upstream(_plain(tensors))[0].items() if key != "ctx_len"}


def from_file(tensors):  # SHIM
    return RWKVConverter().from_flat(_plain(tensors))


def to_file(tensors, ctx_len):  # SHIM
    return RWKVConverter().to_flat({"ctx_len": ctx_len}, tensors)
