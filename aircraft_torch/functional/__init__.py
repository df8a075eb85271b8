"""Tensor maths with no state and no files. Every function runs on the device of its input."""
