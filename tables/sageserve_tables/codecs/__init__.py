"""The code that depends on whether a graph is stored as dense rows or as records."""
