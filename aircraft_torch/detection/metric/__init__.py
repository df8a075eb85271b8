"""`PixelLevelMAP`: from batches of tensors to a `DetectionSet`."""
