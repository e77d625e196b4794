"""Each module observes the shared function plus a deviation of its own: `f_k = g + h_k`."""
