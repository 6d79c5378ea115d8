# llama.yaml's model in half the tokens: Muon, a norm on queries and keys, and a faster embedding and head.
# `builtin` is the Python reference manual that ships with the interpreter. Use --data.path for your own text.
model:
  class_path: lm_modules.LLaMA
  init_args:
    n_layer: 4
    n_head: 4
    n_embd: 128
    qk_norm: true
    optimizer: muon
    emb_lr_scale: 4
    head_lr_scale: 3
data:
  path: builtin
  ctx_len: 64
  micro_bsz: 12
  epoch_steps: 100
lr:
  init: 3e-3
  final: 0
  warmup_steps: 10
  decay: wsd
  decay_fraction: 0.7
trainer:
  max_steps: 500
