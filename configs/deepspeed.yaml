# Overlay: the devices divide the gradients and optimiser state (DeepSpeed ZeRO-2).
# Uses every GPU, or two processes where there is none.
# For another stage, add --trainer.strategy deepspeed_stage_1, deepspeed_stage_3 or one of the _offload forms.
trainer:
  strategy: deepspeed_stage_2
  devices: auto
