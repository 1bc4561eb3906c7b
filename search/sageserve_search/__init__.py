"""The vector index, its maintenance, and search queries."""
