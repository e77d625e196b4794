"""Set a meta-GP up from its modules, and train it."""
