"""LLaMA: rotary positions, RMSNorm, SwiGLU and grouped queries."""
