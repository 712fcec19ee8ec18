"""Tensors that have a shape but no values, and get those from the ranks whenever an operator needs them."""

from .source import Source, end_loans
from .tensor import Call, LazyTensor, Placeholder, aten

__all__ = ["Call", "LazyTensor", "Placeholder", "Source", "aten", "end_loans"]
