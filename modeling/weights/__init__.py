"""Weights on disk: our model folders, pretrained checkpoints, and restoring from them."""
