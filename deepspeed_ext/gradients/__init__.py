"""Reads, writes, statistics, hooks and probes, written once for all stages."""
