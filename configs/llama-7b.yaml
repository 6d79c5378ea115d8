# LLaMA 7B from scratch, by lit-llama's recipe: four GPUs, FSDP, and 600,000 updates at a constant rate.
# It needs --data.path. lit-llama trains on a folder with train.bin and val.bin: Tiny Shakespeare in a SentencePiece
# vocabulary of its own. Text needs --data.tokenizer too, such as LLaMA's tokenizer.model.
# Add --dry_run to see the memory that each device needs.
model:
  class_path: lm_modules.LLaMA
  init_args:
    size: 7B
    grad_cp: true
    betas: [0.9, 0.95]
    weight_decay: 0.1
data:
  ctx_len: 1024
  micro_bsz: 2
  epoch_steps: 2000
lr:
  init: 6e-4
  final: 6e-4
  warmup_steps: 0
  decay: constant
checkpoint:
  every_n_steps: 2000
epoch_checkpoint: null  # Each checkpoint holds the plain weights already, and they take 27 GB.
trainer:
  strategy: fsdp
  devices: 4
  precision: bf16-mixed
  max_steps: 600000
  val_check_interval: 2000
