"""Any causal model of transformers, on the shared training step."""
