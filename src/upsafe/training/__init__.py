"""The layer scan, the losses and the training stages."""
