"""From a vector and a summary to labels or a number."""
