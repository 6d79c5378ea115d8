# Overlay: every device holds the whole model. Uses every GPU, or two processes where there is none.
trainer:
  strategy: ddp
  devices: auto
