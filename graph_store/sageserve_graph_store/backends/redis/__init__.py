"""The store on Redis, Valkey, Sentinel or Cluster. All use the same write path."""
