"""The stores: Redis, SQLite and memory."""
