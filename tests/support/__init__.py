"""Real services, a plain reference and small fixtures that the tests and benchmarks share."""
