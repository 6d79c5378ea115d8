# The quickest way found to a validation loss below 1.88 on Tiny Shakespeare: a small RWKV-4 for a few hundred updates.
# Give the text with --data.path. It is at
# https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt
model:
  class_path: lm_modules.RWKV
  init_args:
    version: 4
    n_layer: 2
    n_embd: 96
    n_ffn: 192
    betas: [0.8, 0.95]
data:
  ctx_len: 64
  micro_bsz: 12
  epoch_steps: 260
lr:
  init: 1e-2
  final: 0
  warmup_steps: 10
  decay: wsd
  decay_fraction: 0.6
trainer:
  max_steps: 260
