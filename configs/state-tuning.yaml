# Overlay for RWKV-5, 6 and 7: freeze the weights, and train the state that each block starts from. It needs --weights.
# `export --format state` writes that state alone, for --state and for RWKV-Runner.
model:
  init_args:
    state_tuning: true
lr:
  init: 1.0  # A state starts at zero, and hardly moves the loss at a learning rate that suits weights.
  final: 0.1
