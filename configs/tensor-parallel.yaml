# Overlay for LLaMA: a node's devices split each block's matrices and share one batch. FSDP shards across nodes.
# Uses every GPU, or two processes where there is none.
trainer:
  strategy: tensor_parallel
  devices: auto
