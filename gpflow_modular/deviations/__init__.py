"""The mixed model, in which a module observes the shared function plus a deviation of its own."""
