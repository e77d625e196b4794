"""Keeps TensorFlow's start-up log out of the test output, and this folder on the import path."""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
