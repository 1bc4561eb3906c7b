"""What layers are made of, written once for NumPy and TensorFlow."""
