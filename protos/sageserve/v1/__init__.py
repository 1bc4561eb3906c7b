"""Version 1 of the gRPC API. `make stubs` generates the modules here from embedding.proto."""
