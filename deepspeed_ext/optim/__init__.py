"""Steps the program's optimizer on master weights that lie in shards. Knows nothing of ZeRO."""
