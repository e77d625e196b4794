"""Frozen modules, and how a set of them adds up as evidence on a meta-GP's functions."""
