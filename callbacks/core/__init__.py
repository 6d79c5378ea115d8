"""What the callbacks are built from. Other callbacks, and strategies, may build on it too."""
