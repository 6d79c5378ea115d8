# Overlay: the devices divide the weights, gradients and optimiser state (FSDP2).
# Uses every GPU, or two processes where there is none.
trainer:
  strategy: fsdp
  devices: auto
