"""The shapes of objects: their area, bounds and IoU, and their pixels in masks and maps."""
