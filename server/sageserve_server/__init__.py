"""The gRPC service: batching, limits, access and metrics."""
