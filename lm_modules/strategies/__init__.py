"""DDP, FSDP with tensor parallelism, and DeepSpeed ZeRO, on GPUs and on CPU processes.

layout       Reads a Trainer's settings into how a run is spread over devices
select       Checks a layout against the model, and gives the Trainer's arguments and the memory that it needs
ddp, fsdp, deepspeed    The Lightning strategies
memory       A device's memory, and what FSDP does with the spare part
checkpoints  Sharded checkpoints, and resuming under another strategy
"""
