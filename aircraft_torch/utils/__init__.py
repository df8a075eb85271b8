"""Helpers for tensors, text, files and metrics that every subject uses."""
