"""Samplers, which turn seed nodes into the arrays of one training step."""
