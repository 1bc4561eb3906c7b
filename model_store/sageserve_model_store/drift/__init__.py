"""Distributions of a model's inputs and scores, measured in one way for training and for serving."""
