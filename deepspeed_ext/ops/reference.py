"""The kernels in torch operations: what the native ones are checked against, and the fallback on a CPU."""

import torch

STATS_COLUMNS = SQUARES, SUM, MAX_ABS, ZEROS, NONFINITE = range(5)
_PIECE = 1 << 22  # elements that are in float64 at a time


def _scaled(tensor: torch.Tensor, scale: float) -> torch.Tensor:
    if scale == 1.0:  # so that a plain move keeps every bit
        return tensor
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32)) * scale


def _store(target: torch.Tensor, values: torch.Tensor, accumulate: bool) -> None:
    values = values.reshape(target.shape)
    target.copy_(values + target if accumulate else values)


def _columns(flat: torch.Tensor, tensors: list[torch.Tensor], rows: int) -> tuple[torch.Tensor, ...]:
    chunks = [-(-tensor.numel() // rows) for tensor in tensors]
    return flat.view(rows, sum(chunks)).split(chunks, dim=1) if chunks else ()


def flatten(
    tensors: list[torch.Tensor], out: torch.Tensor, rows: int, scale: float, squares: torch.Tensor | None
) -> None:
    blocks = _columns(out, tensors, rows)
    for tensor, block in zip(tensors, blocks, strict=True):
        values = _scaled(tensor, scale).reshape(-1)
        if padding := block.numel() - values.numel():
            values = torch.nn.functional.pad(values, (0, padding))
        _store(block, values, accumulate=False)
    if squares is not None:
        measure(list(blocks), squares)


def unflatten(flat: torch.Tensor, tensors: list[torch.Tensor], rows: int, scale: float, accumulate: bool) -> None:
    for tensor, block in zip(tensors, _columns(flat, tensors, rows), strict=True):
        _store(tensor, _scaled(block, scale).reshape(-1)[: tensor.numel()], accumulate)


def transfer(
    sources: list[torch.Tensor],
    targets: list[torch.Tensor],
    scale: float,
    accumulate: bool,
    squares: torch.Tensor | None,
) -> None:
    for source, target in zip(sources, targets, strict=True):
        _store(target, _scaled(source, scale), accumulate)
    if squares is not None:
        measure(targets, squares)


def measure(tensors: list[torch.Tensor], out: torch.Tensor, least: torch.dtype = torch.float64) -> None:
    for tensor, row in zip(tensors, out, strict=True):
        for piece in tensor.reshape(-1).split(_PIECE) if tensor.numel() else ():
            values = piece.to(torch.promote_types(piece.dtype, least))
            squares = values.square().sum()
            if out.dim() == 1:
                row.add_(squares)
                continue
            largest = values.abs().nan_to_num(nan=0.0, posinf=torch.inf).max().maximum(row[MAX_ABS])
            row.add_(torch.stack([squares, values.sum(), largest, (values == 0).sum(), (~values.isfinite()).sum()]))
            row[MAX_ABS] = largest
