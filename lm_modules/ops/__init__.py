"""The recurrences and other fused operations, each with a plain reference."""
