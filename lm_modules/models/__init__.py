"""The LightningModule that all architectures share, their common layers, and a folder for each architecture."""
