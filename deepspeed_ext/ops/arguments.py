"""Argument checks of the public operators."""

import itertools
import numbers
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch

from ..errors import ArgumentError
from .kernels import NATIVE_DTYPES, Kernels


def as_list(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    if isinstance(tensors, torch.Tensor) or not isinstance(tensors, Iterable):
        raise ArgumentError(f"tensors must be a list of tensors, not a {type(tensors).__name__}.")
    return tensors if isinstance(tensors, list) else list(tensors)


def as_scale(scale: float) -> float:
    if not isinstance(scale, numbers.Real):
        raise ArgumentError(f"scale must be a number, not a {type(scale).__name__}.")
    return float(scale)


def device_of(tensor: torch.Tensor, name: str) -> torch.device:
    if not isinstance(tensor, torch.Tensor):
        raise ArgumentError(f"{name} must be a tensor, not a {type(tensor).__name__}.")
    return tensor.device


@contextmanager
def checked(kernels: Kernels, check: Callable[[], None]) -> Iterator[None]:
    """The native kernels check far faster than Python can, so `check` then only words what they refused."""
    if not kernels.native:
        check()
    try:
        yield
    except (RuntimeError, TypeError):
        check()
        raise


def check(tensors: list[torch.Tensor], flat: torch.Tensor, flat_name: str, rows: int, flat_is_written: bool) -> None:
    operands = [(flat_name, flat, flat_is_written)]
    operands += [(f"tensors[{i}]", tensor, not flat_is_written) for i, tensor in enumerate(tensors)]
    ranges = []
    for name, tensor, written in operands:
        if device_of(tensor, name) != flat.device:
            raise ArgumentError(f"{name} is on {tensor.device}, but {flat_name} is on {flat.device}.")
        if tensor.layout != torch.strided:
            raise ArgumentError(f"{name} must be dense, not {tensor.layout}.")
        if tensor.dtype not in NATIVE_DTYPES:
            raise ArgumentError(f"{name} must be float32, bfloat16 or float16, not {tensor.dtype}.")
        if tensor.numel() == 0:
            continue
        if written and any(step == 0 and size > 1 for step, size in zip(tensor.stride(), tensor.shape, strict=True)):
            raise ArgumentError(f"{name} is expanded, so it cannot be written to.")
        if tensor.is_contiguous():
            ranges.append((tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes, written, name))
    needed = rows * sum(-(-tensor.numel() // rows) for tensor in tensors)
    if flat.shape != (needed,):
        raise ArgumentError(f"{flat_name} must have shape ({needed},), not {tuple(flat.shape)}.")
    _check_no_overlap(sorted(ranges))


def _check_no_overlap(ranges: list[tuple[int, int, bool, str]]) -> None:
    furthest = {False: (0, ""), True: (0, "")}  # by whether the tensor is written
    for start, end, written, name in ranges:
        for other_end, other in itertools.compress(furthest.values(), (written, True)):
            if start < other_end:
                raise ArgumentError(f"{name} and {other} overlap in memory.")
        furthest[written] = max(furthest[written], (end, name))
