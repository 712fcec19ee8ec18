"""Statistics of whole gradients, from each rank's parts."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..comm.context import CommContext
from ..ops.reference import MAX_ABS, STATS_COLUMNS
from ..reduction.layout import ShardLayout


class GradStats(NamedTuple):
    norm: float
    max_abs: float
    mean: float
    zero_fraction: float
    nonfinite: int


NO_ELEMENTS = GradStats(0.0, 0.0, 0.0, 0.0, 0)


def measure(tensors: list[torch.Tensor], comm: CommContext, detailed: bool) -> torch.Tensor:
    """A float64 row per tensor, on the training device: all of `STATS_COLUMNS`, or the sum of squares alone."""
    devices = {tensor.device for tensor in tensors} or {comm.device}
    if len(devices) > 1:  # partly offloaded
        return torch.cat([measure([tensor], comm, detailed) for tensor in tensors])
    (device,) = devices
    table = torch.zeros(len(tensors), len(STATS_COLUMNS) if detailed else 1, dtype=torch.float64, device=device)
    comm.kernels_for(device).measure(tensors, table if detailed else table.view(-1))
    return table.to(comm.device)


def combine(layouts: Sequence[ShardLayout], table: torch.Tensor) -> torch.Tensor:
    """Join the ranks' rows, on the CPU, in one collective per process group."""
    groups = dict.fromkeys(layout.group for layout in layouts)
    combined = torch.empty_like(table)
    for group in groups:
        rows = slice(None) if len(groups) == 1 else [i for i, layout in enumerate(layouts) if layout.group is group]
        if table.shape[1] > MAX_ABS:
            combined[rows] = join_rows(group.stack(table[rows]))
        else:
            combined[rows] = group.total(table[rows])
    return combined.cpu()


def join_rows(stacked: torch.Tensor) -> torch.Tensor:
    """Along the first dimension. Every column but `MAX_ABS` is a sum."""
    joined = stacked.sum(0)
    joined[..., MAX_ABS] = stacked[..., MAX_ABS].amax(0)
    return joined


def grad_stats(row: Sequence[float], numel: int, loss_scale: float) -> GradStats:
    squares, total, largest, zeros, nonfinite = row[: len(STATS_COLUMNS)]
    largest = math.nan if math.isnan(squares) else largest  # the kernels' maximum passes over NaN
    return GradStats(
        math.sqrt(squares) / loss_scale, largest / loss_scale, total / numel / loss_scale, zeros / numel, int(nonfinite)
    )
