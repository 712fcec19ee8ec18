"""Gathering and releasing ZeRO-3 parameters."""

from .. import compat  # noqa: F401  (it checks DeepSpeed's names before they are imported)
