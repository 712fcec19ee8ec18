"""Saves checkpoints all or nothing, and loads them on any number of ranks. docs/checkpoints.md has the formats."""

from .. import compat  # noqa: F401  (it checks DeepSpeed's names before they are imported)
