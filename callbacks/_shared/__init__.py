"""What the callbacks are built from. Nothing here imports a callback."""
