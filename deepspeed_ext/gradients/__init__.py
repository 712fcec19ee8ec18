"""Reads, writes, statistics, hooks and probes, written once over slots and their stores."""
