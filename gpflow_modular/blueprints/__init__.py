"""GPflow objects without variables: a hashable tree of classes, and the arrays that fill it.

Modules hold their kernel, mean and likelihood this way, files store it, and training varies the
arrays alone. Equal trees share their traced TensorFlow functions.
"""
