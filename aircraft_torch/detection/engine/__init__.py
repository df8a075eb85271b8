"""Rank, pair, match, count and score: one sequence of tensor operations for every protocol and device."""
