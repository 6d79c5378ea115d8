# Overlay, in place of lora.yaml: QLoRA. The blocks' frozen matrices are held in 4 bits, and quantised as they load.
# It needs bitsandbytes. `export --format peft` keeps the adapters apart.
model:
  init_args:
    lora_rank: 8
    lora_alpha: 16
    frozen_dtype: nf4
    grad_cp: true  # Otherwise the activations would take more memory than the weights. false is faster.
checkpoint:
  frozen_once: true  # The frozen weights are written once, beside the checkpoints.
lr:
  init: 5e-4  # Adapters take a higher learning rate than the weights themselves.
  final: 5e-5
