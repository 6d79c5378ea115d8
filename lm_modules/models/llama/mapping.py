# ruff: noqa: ANN001, ANN201
def to_lit_llama(tensors, n_head):  # SHIM: use tests.weights.tiny.to_lit_llama
    return __import__("tests.weights.tiny").weights.tiny.to_lit_llama(tensors, n_head)
