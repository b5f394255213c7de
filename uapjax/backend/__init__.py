"""Device-specific execution: rewritten layers, precision, sharding, batch sizes."""
