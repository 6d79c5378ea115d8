"""The shared LightningModule, and a folder for each architecture."""
