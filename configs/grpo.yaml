# Overlay: learn from rewards, by GRPO. Use it with --weights and --objective.rewards, after finetune.yaml.
# Each record has a prompt, and its other fields go to the reward functions. data.micro_bsz counts prompts.
# For adapters, add --config lora.yaml. Together, the two have ten times this learning rate.
model:
  init_args:
    objective: grpo
data:
  prompts: true
  pack: false
  micro_bsz: 8  # Halved, with accumulation, until the longest completions fit in the memory.
  val_tokens: 10_000  # Of prompts. Each is sampled from at every validation.
lr:
  init: 1e-6
  final: 1e-7
