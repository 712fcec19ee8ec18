"""How far two runs are apart, and how far rounding may take them."""

import math
from typing import NamedTuple

import torch

from .twin import Tensors


class Difference(NamedTuple):
    """Ordered by size."""

    size: float
    place: str


def tolerance(dtype: torch.dtype, terms: int) -> float:
    """For a gradient that is a sum of `terms`, whose rounding errors add up like a random walk."""
    return max(torch.finfo(dtype).eps * (6 + math.sqrt(terms)), 1e-3)


def between_tensors(actual: Tensors, expected: Tensors, when: str) -> Difference:
    errors = {name: actual[name] - tensor if name in actual else tensor * math.nan for name, tensor in expected.items()}
    return _largest(errors, expected, when)


def between_updates(actual: Tensors, expected: Tensors, first: Tensors, dtype: torch.dtype) -> Difference:
    """Relative to the change since `first`, which a share of a weight could exceed. Rounding to `dtype` is free."""
    rounding = torch.finfo(dtype).eps / 2
    errors = {name: ((actual[name] - end).abs() - rounding * end.abs()).relu() for name, end in expected.items()}
    return _largest(errors, {name: end - first[name] for name, end in expected.items()}, "")


def between_numbers(actual: float, expected: float, place: str) -> Difference:
    return Difference(_ratio(abs(actual - expected), abs(expected)), place)


def _largest(errors: Tensors, references: Tensors, when: str) -> Difference:
    return max(
        Difference(_ratio(errors[name].norm().item(), reference.norm().item()), f"{name}{when}")
        for name, reference in references.items()
    )


def _ratio(error: float, reference: float) -> float:
    """Infinite for NaN, which would pass every comparison, and for a reference that shows nothing."""
    return error / reference if math.isfinite(error) and 0 < reference < math.inf else math.inf
