"""The rules of training: accumulation, the update, and changes to the model."""

from .. import compat  # noqa: F401  (it checks DeepSpeed's names before they are imported)
