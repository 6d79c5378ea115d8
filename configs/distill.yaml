# Overlay: learn from a teacher. Use it with --objective.teacher, after finetune.yaml or a recipe for a new model.
# It trains on the data's answers or text, and with --objective.on_policy true on the student's own completions.
model:
  init_args:
    objective: distill
