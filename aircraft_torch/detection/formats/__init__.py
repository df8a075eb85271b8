"""From annotation and result files to a `DetectionSet`."""
