"""Fused flatten and unflatten of tensor lists, on CPU and CUDA."""

import operator
from collections.abc import Iterable

import torch

from ..errors import ArgumentError
from . import arguments
from .kernels import kernels_for

__all__ = ["flatten", "unflatten"]


@torch.no_grad()
def flatten(
    tensors: Iterable[torch.Tensor], out: torch.Tensor, world_size: int = 1, scale: float = 1.0
) -> torch.Tensor:
    """Fill the 1-D `out` with `world_size` rows, and return it.

    Row r holds each tensor's r-th chunk of `ceil(numel / world_size)` elements, zero-padded, multiplied by `scale`
    in float32 and cast to `out.dtype`.
    """
    tensors, scale = arguments.as_list(tensors), arguments.as_scale(scale)
    if not hasattr(world_size, "__index__") or world_size < 1:
        raise ArgumentError(f"world_size must be an integer of at least 1, not {world_size!r}.")
    rows = operator.index(world_size)
    kernels = kernels_for(arguments.device_of(out, "out"))
    with arguments.checked(kernels, lambda: arguments.check(tensors, out, "out", rows, flat_is_written=True)):
        kernels.flatten(tensors, out, rows, scale, None)
    torch.autograd.graph.increment_version(out)
    return out


@torch.no_grad()
def unflatten(
    flat: torch.Tensor, tensors: Iterable[torch.Tensor], scale: float = 1.0, accumulate: bool = False
) -> None:
    """Copy or add consecutive pieces of the 1-D `flat` into the tensors, scaled in float32 and then cast."""
    tensors, scale = arguments.as_list(tensors), arguments.as_scale(scale)
    kernels = kernels_for(arguments.device_of(flat, "flat"))
    with arguments.checked(kernels, lambda: arguments.check(tensors, flat, "flat", 1, flat_is_written=False)):
        kernels.unflatten(flat, tensors, 1, scale, bool(accumulate))
    kernels.increment_version(tensors)
