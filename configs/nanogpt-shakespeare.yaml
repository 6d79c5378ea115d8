# nanoGPT's CPU recipe for Tiny Shakespeare, by characters. Give the text with --data.path. It is at
# https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt
model:
  class_path: lm_modules.NanoGPT
  init_args:
    n_layer: 4
    n_head: 4
    n_embd: 128
    bias: false
    dropout: 0.0
    betas: [0.9, 0.99]
data:
  ctx_len: 64
  micro_bsz: 12
  epoch_steps: 500
lr:
  init: 1e-3
  final: 1e-4
  warmup_steps: 100
  decay: cosine
trainer:
  max_steps: 2000
