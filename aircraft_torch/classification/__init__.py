"""FGVC-Aircraft's official score: the accuracy metrics, triplet files and their report."""
