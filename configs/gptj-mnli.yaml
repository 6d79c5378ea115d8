# GPT-J 6B on MNLI, with the loss and the accuracy on the answer alone. It downloads 24 GB of weights.
# Give --data.path and --data.val_path: JSON Lines or Parquet with premise, hypothesis and label, such as the
# train and validation_matched files under mnli/ at https://huggingface.co/datasets/nyu-mll/glue
# Weights, gradients and Adam's state take 97 GB, so add --config fsdp.yaml, deepspeed.yaml or lora.yaml.
weights: EleutherAI/gpt-j-6b
model:
  class_path: lm_modules.HuggingFaceLM
  init_args:
    grad_cp: true
    weight_decay: 0.01
data:
  prompt_template: "Premise: {premise}\nHypothesis: {hypothesis}\nAnswer:"
  answer_template: " {label}"
  label_words: {0: entailment, 1: neutral, 2: contradiction, -1: null}  # -1 marks a row without a label.
  ctx_len: 256
  micro_bsz: 8
  epoch_steps: 1000
lr:
  init: 1e-5
  final: 1e-6
  warmup_steps: 100
  decay: linear
checkpoint:
  every_n_steps: 500
epoch_checkpoint: null  # Each checkpoint holds the weights already.
trainer:
  precision: bf16-mixed
  max_steps: 6000
  val_check_interval: 500
