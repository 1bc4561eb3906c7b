"""The steps of schema inference: tables, ids, keys and times. `schema_inference.py` combines them."""
