"""Reading and validating graph files, loading them into a store, and dumping a store."""
