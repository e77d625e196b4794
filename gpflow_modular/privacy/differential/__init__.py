"""Differential privacy. `basis` and `release` alone see rows; the rest is post-processing."""
