# Overlay: freeze the weights, and train LoRA adapters on every projection in the blocks. Use it with --weights.
# Loading, generating and exporting merge the adapters.
model:
  init_args:
    lora_rank: 8
    lora_alpha: 16
lr:
  init: 5e-4  # Adapters take a higher rate than the weights themselves.
  final: 5e-5
