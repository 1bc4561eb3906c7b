"""From the stored values of a node to its state at level 0."""
