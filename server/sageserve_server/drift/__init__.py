"""Metrics for the scores and the input columns of recent calls, and for their drift from training."""
