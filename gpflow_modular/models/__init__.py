"""The GPflow models, and what is built from many modules."""
