"""Fitting models, which needs TensorFlow, and evaluating them, which does not."""
