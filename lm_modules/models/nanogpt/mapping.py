# ruff: noqa: ANN001, ANN201
def to_nanogpt(tensors):  # SHIM: use tests.weights.tiny.to_nanogpt
    return __import__("tests.weights.tiny").weights.tiny.to_nanogpt(tensors)
