# Overlay for rwkv7.yaml or llama.yaml: GRPO from random weights. It needs no GPU and no download.
# After `4271>` the model is to write the number's last digit and its first, `14`. It sees only rewards, and no answer.
model:
  init_args:
    n_layer: 2
    objective:
      class_path: grpo
      init_args:
        rewards: [exact_answer]
        group_size: 16
        max_new_tokens: 2
        generation_batch_size: 512
data:
  path: builtin-digits
  ctx_len: 8
  micro_bsz: 32
  val_tokens: 2000
lr:
  init: 1e-3
  final: 1e-4
  warmup_steps: 20
epoch_checkpoint: null
validations: 10
trainer:
  max_steps: 400
