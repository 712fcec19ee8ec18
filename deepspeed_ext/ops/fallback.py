"""The kernels for a device that has no native ones: a few of torch's operations on whole lists, never in float64."""

import functools

import torch

from .._torch import add_each, chunk_cat, copy_each, multiply_each, norm_each
from . import reference


def _working_dtype(tensors: list[torch.Tensor]) -> torch.dtype:
    dtypes = {tensor.dtype for tensor in tensors}
    return functools.reduce(torch.promote_types, dtypes, torch.float32 if len(dtypes) > 1 else tensors[0].dtype)


def flatten(
    tensors: list[torch.Tensor], out: torch.Tensor, rows: int, scale: float, squares: torch.Tensor | None
) -> None:
    if not (filled := [tensor.reshape(-1) for tensor in tensors if tensor.numel()]):
        return
    dtype = _working_dtype([out, *filled])
    staged = out if out.dtype == dtype else torch.empty_like(out, dtype=dtype)
    if len({tensor.dtype for tensor in filled}) > 1:
        filled = [tensor.to(dtype) for tensor in filled]
    chunk_cat(filled, 0, rows, out=staged.view(rows, -1))
    if scale != 1.0:
        staged.mul_(scale)
    if staged is not out:
        out.copy_(staged)
    if squares is not None:
        _add_squares(tensors, squares, scale)


def unflatten(flat: torch.Tensor, tensors: list[torch.Tensor], rows: int, scale: float, accumulate: bool) -> None:
    if rows > 1:
        return reference.unflatten(flat, tensors, rows, scale, accumulate)
    if tensors and (scale != 1.0 or accumulate) and (dtype := _working_dtype([flat, *tensors])) != flat.dtype:
        flat = flat.to(dtype)
    pieces = flat.split([tensor.numel() for tensor in tensors]) if tensors else ()
    transfer(list(pieces), tensors, scale, accumulate, None)


def transfer(
    sources: list[torch.Tensor],
    targets: list[torch.Tensor],
    scale: float,
    accumulate: bool,
    squares: torch.Tensor | None,
) -> None:
    if not targets:
        return
    sources = [source.reshape(target.shape) for source, target in zip(sources, targets, strict=True)]
    if accumulate:
        add_each(targets, sources, alpha=scale)
    elif scale == 1.0:
        copy_each(targets, sources)
    elif all(target.dtype in (source.dtype, torch.float32) for source, target in zip(sources, targets, strict=True)):
        copy_each(targets, sources)
        multiply_each(targets, scale)
    else:  # scaled before the cast, or fp16 would overflow
        reference.transfer(sources, targets, scale, False, None)
    if squares is not None:
        _add_squares(targets, squares, 1.0)


def measure(tensors: list[torch.Tensor], out: torch.Tensor) -> None:
    if out.dim() == 1:
        return _add_squares(tensors, out, 1.0)
    reference.measure(tensors, out, torch.float32)


def _add_squares(tensors: list[torch.Tensor], out: torch.Tensor, scale: float) -> None:
    if tensors:
        dtype = torch.promote_types(_working_dtype(tensors), torch.float32)
        norms = torch.stack(norm_each(tensors, 2, dtype=dtype)).to(out.dtype)
        out.addcmul_(norms, norms, value=scale**2)
