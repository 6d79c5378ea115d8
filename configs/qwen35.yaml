# Quick start: a small Qwen3.5, by characters. It needs no GPU and no download.
# `builtin` is the Python reference manual that ships with the interpreter. Use --data.path for your own text.
model:
  class_path: lm_modules.Qwen35
  init_args:
    n_layer: 4
    n_head: 4
    n_embd: 128
data:
  path: builtin
  ctx_len: 64
  micro_bsz: 12
  epoch_steps: 200
lr:
  init: 2e-3
  final: 2e-4
  warmup_steps: 50
  decay: cosine
trainer:
  max_steps: 800
