"""Numba set-up, array helpers, id hashing and the allocator."""
