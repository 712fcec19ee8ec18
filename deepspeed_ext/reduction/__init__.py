"""Where each gradient's shards lie, and flatten, collective, unflatten. Knows nothing of ZeRO."""
