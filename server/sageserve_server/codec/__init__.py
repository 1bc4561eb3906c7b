"""Conversion between protobuf messages and the arrays that the engine and the store use."""
