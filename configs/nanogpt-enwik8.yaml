# nanoGPT on enwik8, the first 100 million bytes of a Wikipedia dump. It is sized for one GPU.
# Give the archive or its address: --data.path https://mattmahoney.net/dc/enwik8.zip
# Afterwards, `test --weights RUN/checkpoints/best.ckpt` gives the bits per character of the last 5 million bytes.
model:
  class_path: lm_modules.NanoGPT
  init_args:
    n_layer: 12
    n_head: 8
    n_embd: 512
    dropout: 0.1
data:
  tokenizer: byte
  val_fraction: 0.05
  val_tokens: 5_000_000
  test_fraction: 0.05
  ctx_len: 512
  micro_bsz: 32
  epoch_steps: 5000
lr:
  init: 6e-4
  final: 6e-5
  warmup_steps: 2000
  decay: cosine
trainer:
  max_steps: 100_000
  precision: bf16-mixed
