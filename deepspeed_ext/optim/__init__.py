"""Steps an unmodified optimizer on whole parameters that lie in shards. Knows nothing of ZeRO."""
