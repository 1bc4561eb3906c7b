"""The unary RPCs over HTTP, in the JSON mapping of protobuf."""
