"""What a mutation does to the stored graph. A write commits the resulting delta, and a read overlays it."""
