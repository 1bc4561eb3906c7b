"""The in-memory cache: a graph tier that all models share, and a state tier for each model."""
