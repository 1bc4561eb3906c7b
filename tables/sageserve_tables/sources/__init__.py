"""The ways to read files as one stream of node and edge chunks: as dense rows, as records, or from a dump."""
