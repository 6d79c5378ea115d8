"""The operations that have a fast kernel. Each chooses its kernel by device, and has a naive version beside it.

    wkv          RWKV's recurrences, on the backends `wkv_fla` (CUDA), `cpu.wkv` and `wkv_chunked` (any device)
    delta_rule   The recurrence of Gated DeltaNet, on the same backends
    attention    Causal attention, with GQA and packed documents. `attention_varlen` is its CUDA kernel for those
    elementwise  Token shift, a short convolution, gates, norms and RoPE
    linear       Matmul with a weight
    lora         A frozen projection fused with its adapter
    nf4          Matrices in 4 bits, on bitsandbytes
    loss         Cross-entropy fused with the head

Shapes use B for the batch, T for the sequence length, C for the width, H for the heads and N for the head size.
"""
