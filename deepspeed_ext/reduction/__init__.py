"""Agreeing on buckets, then flatten, collective, unflatten. Knows nothing of ZeRO."""
