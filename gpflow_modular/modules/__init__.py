"""Frozen modules: what they hold, how a model becomes one, and how they add up as evidence."""
