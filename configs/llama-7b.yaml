# LLaMA 7B from scratch, by lit-llama's recipe: four GPUs, FSDP, and 600,000 updates at a constant learning rate.
# It needs --data.path. Give it tokens in LLaMA's vocabulary, such as a folder with lit-llama's train.bin and val.bin
# (with --data.format uint16), or text with --data.tokenizer tokenizer.model.
# Add --dry_run to see the memory that each device needs.
model:
  class_path: lm_modules.LLaMA
  init_args:
    size: 7B
    vocab_size: 32000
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
