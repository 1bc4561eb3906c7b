"""A model and a graph give vectors."""
