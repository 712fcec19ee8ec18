"""Gathering and releasing ZeRO-3 parameters."""
