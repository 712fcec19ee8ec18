"""Reads config files, and our block in them."""
