"""Conclusions that are drawn from `Matches`: size limits, error types, thresholds and intervals."""
