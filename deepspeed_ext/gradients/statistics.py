"""Statistics of whole gradients, from each rank's parts."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..ops.reference import MAX_ABS, STATS_COLUMNS
from ..reduction.reducer import Wiring
from ..reduction.slot import Slot


class GradStats(NamedTuple):
    norm: float
    max_abs: float
    mean: float
    zero_fraction: float
    nonfinite: int


NO_ELEMENTS = GradStats(0.0, 0.0, 0.0, 0.0, 0)


def measure(tensors: list[torch.Tensor], wiring: Wiring, detailed: bool) -> torch.Tensor:
    """A float64 row per tensor, on the training device: all of `STATS_COLUMNS`, or the sum of squares alone."""
    devices = {tensor.device for tensor in tensors} or {wiring.device}
    if len(devices) > 1:  # partly offloaded
        return torch.cat([measure([tensor], wiring, detailed) for tensor in tensors])
    (device,) = devices
    table = torch.zeros(len(tensors), len(STATS_COLUMNS) if detailed else 1, dtype=torch.float64, device=device)
    wiring.kernels_for(device).measure(tensors, table if detailed else table.view(-1))
    return table.to(wiring.device)


def combine(slots: Sequence[Slot], table: torch.Tensor) -> torch.Tensor:
    """Join the ranks' rows, on the CPU, in one collective per process group. Every column but `MAX_ABS` is a sum."""
    channels = dict.fromkeys(slot.channel for slot in slots)
    combined = torch.empty_like(table)
    for channel in channels:
        rows = slice(None) if len(channels) == 1 else [i for i, slot in enumerate(slots) if slot.channel is channel]
        if table.shape[1] > MAX_ABS:
            stacked = channel.stack(table[rows])
            joined = stacked.sum(0)
            joined[:, MAX_ABS] = stacked[:, :, MAX_ABS].amax(0)
            combined[rows] = joined
        else:
            combined[rows] = channel.total(table[rows])
    return combined.cpu()


def grad_stats(row: Sequence[float], numel: int, loss_scale: float) -> GradStats:
    squares, total, largest, zeros, nonfinite = row[: len(STATS_COLUMNS)]
    largest = math.nan if math.isnan(squares) else largest  # the kernels' maximum passes over NaN
    return GradStats(
        math.sqrt(squares) / loss_scale, largest / loss_scale, total / numel / loss_scale, zeros / numel, int(nonfinite)
    )
