"""Labels that are computed from the events in a window of time after each cutoff."""
