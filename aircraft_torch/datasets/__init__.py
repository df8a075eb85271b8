"""FGVC-Aircraft with its download and cache, datasets with maps, and drawn demo data."""
