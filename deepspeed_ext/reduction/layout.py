"""Which rank owns which elements of one parameter."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..comm.group import CommGroup


class Placement(NamedTuple):
    """A place in a flat group that is cut into equal partitions, one per rank, wherever the cuts fall."""

    group: int
    offset: int
    partition_size: int


@dataclass(frozen=True, eq=False, repr=False)
class ShardLayout:
    """A rank owns the r-th of `group.size` equal chunks of the flattened tensor, unless `placement` says otherwise."""

    param: torch.Tensor
    shape: torch.Size
    group: CommGroup
    comm_dtype: torch.dtype
    placement: Placement | None = None
    replicated: bool = False  # every rank keeps the whole gradient, and owns its chunk only for reading
    index: int = 0  # among a window's gradients or a model's weights, the same on all ranks

    # Of a gradient only.
    name: str = ""
    divisor: float = 1.0  # turns the sum over ranks into their mean
    fixed_accum_dtype: torch.dtype | None = None
    counts_in_norm: bool = True  # or another rank, which has another part of the model, counts its own copy

    @property
    def accum_dtype(self) -> torch.dtype:
        return self.fixed_accum_dtype or self.param.dtype

    @functools.cached_property
    def numel(self) -> int:
        return self.shape.numel()

    @functools.cached_property
    def chunk(self) -> int:
        return -(-self.numel // self.group.size)

    @functools.cached_property
    def start(self) -> int:
        return self.range_of(self.group.rank)[0]

    @functools.cached_property
    def stop(self) -> int:
        return self.range_of(self.group.rank)[1]

    def range_of(self, rank: int) -> tuple[int, int]:
        if self.placement is None:
            start, size = rank * self.chunk, self.chunk
        else:
            _, offset, size = self.placement
            start = rank * size - offset
        return min(max(start, 0), self.numel), min(max(start + size, 0), self.numel)
