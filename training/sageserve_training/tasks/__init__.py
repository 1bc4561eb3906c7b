"""Training tasks. Each one selects the seed nodes of a step, and computes the loss from their embeddings."""
