"""History aggregates: what a head reads of the events before a time."""
