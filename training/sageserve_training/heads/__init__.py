"""Fitting what a head reads besides the vector: aggregates, a small network, boosted trees, and their blend."""
