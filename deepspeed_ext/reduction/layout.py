"""Which rank owns which elements of one parameter."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from ..comm.group import CommGroup


class Placement(NamedTuple):
    """A place in a flat group that is cut into equal partitions, one per rank, wherever the cuts fall."""

    group: int
    offset: int
    partition_size: int


@dataclass(eq=False, repr=False, slots=True)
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

    # Worked out once, because each pass reads them.
    bit: int = field(init=False)
    numel: int = field(init=False)
    chunk: int = field(init=False)
    start: int = field(init=False)
    stop: int = field(init=False)

    def __post_init__(self) -> None:
        self.bit, self.numel = 1 << self.index, self.shape.numel()
        self.chunk = -(-self.numel // self.group.size)
        self.start, self.stop = self.range_of(self.group.rank)

    @property
    def accum_dtype(self) -> torch.dtype:
        return self.fixed_accum_dtype or self.param.dtype

    def range_of(self, rank: int) -> tuple[int, int]:
        if self.placement is None:
            start, size = rank * self.chunk, self.chunk
        else:
            _, offset, size = self.placement
            start = rank * size - offset
        return min(max(start, 0), self.numel), min(max(start + size, 0), self.numel)
