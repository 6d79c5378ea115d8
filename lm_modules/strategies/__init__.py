"""DeepSpeed, FSDP and DDP, on GPUs and on CPU processes."""
