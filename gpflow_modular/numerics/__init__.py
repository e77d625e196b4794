"""Arithmetic that knows nothing of GPs."""
