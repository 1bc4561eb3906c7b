"""Training on a stored graph that does not fit in memory, one subgraph at a time."""
