"""From a trained GP to a module."""
