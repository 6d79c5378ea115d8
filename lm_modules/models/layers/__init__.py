"""The layers that several architectures are built from."""
