"""Compares a set of kernels with the torch reference on awkward inputs."""

import itertools
from typing import Any

import torch

from . import adam, reference

_SIZES = (1, 7, 0, 64, 257, 8192, 8193, 20011)


def find_difference(kernels: Any, device: torch.device) -> str | None:
    """Say which operator differs from the reference on `device`, if any does."""
    generator = torch.Generator().manual_seed(0)  # the global one belongs to the training run
    values = torch.randn(sum(_SIZES) + 1, generator=generator, dtype=torch.float32, device="cpu")
    values[1:5] = torch.tensor([torch.nan, torch.inf, -torch.inf, 1e30], dtype=torch.float32, device="cpu")
    values = values.to(device)
    for source, target in itertools.product((torch.float32, torch.bfloat16, torch.float16), repeat=2):
        expected = _exercise(reference, values.to(source), target)
        for name, result in _exercise(kernels, values.to(source), target).items():
            tolerance = 1e-9 if result.dtype == torch.float64 else 0.0
            if not torch.allclose(result, expected[name], rtol=tolerance, atol=0.0, equal_nan=True):
                return f"{name} from {source} to {target} differs from the torch reference"
        expected = _step(adam, values, source, target)
        for name, result in _step(kernels, values, source, target).items():
            if not torch.allclose(result, expected[name], rtol=1e-5, atol=1e-5, equal_nan=True):
                return f"{name} with {source} gradients and {target} weights differs from the torch reference"
    words = torch.arange(-(2**15), 2**15, dtype=torch.int32, device=device).to(torch.int16)
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        copy = torch.zeros_like(words)
        kernels.transfer([words.view(dtype)], [copy.view(dtype)], 1.0, False, None)
        if not torch.equal(copy, words):
            return f"a plain copy of {dtype} changes bits"
    return None


def _exercise(kernels: Any, values: torch.Tensor, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    rows = 3
    tensors = list(values[1:].split(_SIZES))  # unaligned
    flat = values.new_ones(rows * sum(-(-size // rows) for size in _SIZES), dtype=dtype)
    squares = values.new_zeros(len(_SIZES), dtype=torch.float64)
    kernels.flatten(tensors, flat, rows, 1 / 3, squares)
    restored = torch.ones_like(values[1:])
    kernels.unflatten(flat, list(restored.split(_SIZES)), rows, 0.7, True)
    added = torch.ones_like(values[1:], dtype=dtype)
    kernels.transfer(tensors, list(added.split(_SIZES)), 1.0, True, None)
    stats = values.new_zeros(len(_SIZES), len(reference.STATS_COLUMNS), dtype=torch.float64)
    kernels.measure(tensors, stats)
    return {"flatten": flat, "flatten's squares": squares, "unflatten": restored, "transfer": added, "measure": stats}


def _step(kernels: Any, values: torch.Tensor, grad: torch.dtype, weight: torch.dtype) -> dict[str, torch.Tensor]:
    starts = itertools.accumulate(_SIZES, initial=0)
    table = adam.table_of(
        adam.Piece(size, 0, start, 0, start + 1, adam.ABSENT if size == 257 else 0, start)
        for size, start in zip(_SIZES, starts, strict=False)
    )
    steps = torch.tensor([1, 2, 1, 0, 7, 3, 3, 1000], device="cpu")
    master = values.flip(0)
    exp_avg, exp_avg_sq, weights = master / 2, master.square() + 0.1, master.to(weight, copy=True)
    weights[::5] = 3  # as the program writes
    kernels.take_written(table, [taken := master.clone()], [weights])
    options = adam.AdamOptions(0.1, 0.9, 0.99, 1e-3, 0.2, decoupled=grad == weight)
    factor = values.new_full((), 0.3) if grad == weight else 0.3
    kernels.adam(table, steps, [master], [exp_avg], [exp_avg_sq], [values.to(grad)], [weights], factor, options)
    state = torch.stack([master, exp_avg, exp_avg_sq])
    return {"take_written": taken, "adam": state, "adam's weight": (weights == master.to(weight)).float()}
