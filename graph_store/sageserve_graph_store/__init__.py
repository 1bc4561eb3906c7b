"""The graph: its header, changes, sampling rule and log, in Redis, SQLite or memory."""
