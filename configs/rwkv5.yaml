# Quick start: a small RWKV-5, by characters. It needs no GPU and no download.
# `builtin` is the Python reference manual that ships with the interpreter. Use --data.path for your own text.
model:
  class_path: lm_modules.RWKV
  init_args:
    version: 5
    n_layer: 4
    n_embd: 128
data:
  path: builtin
  ctx_len: 64
  micro_bsz: 12
  epoch_steps: 200
lr:
  init: 4e-3
  final: 2e-4
  warmup_steps: 20
  decay: cosine
trainer:
  max_steps: 800
