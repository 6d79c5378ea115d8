# The defaults of RWKV-LM's train.py for RWKV-4, whose flags you can paste after this config.
# Give your corpus with --data_file: text, .npy, raw tokens, or binidx as RWKV-LM's make_data.py writes it.
model:
  class_path: lm_modules.RWKV
  init_args:
    version: 4
    n_layer: 6
    n_embd: 512
    betas: [0.9, 0.99]
data:
  ctx_len: 1024
  micro_bsz: 12
  epoch_steps: 1000
lr:
  init: 6e-4
  final: 1e-5
  warmup_steps: 0
  decay: exp
epoch_checkpoint:
  every_n_epochs: 5
trainer:
  max_epochs: 500
