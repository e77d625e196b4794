"""What a trained GP predicts: in NumPy for plain calls, and in TensorFlow for all others."""
