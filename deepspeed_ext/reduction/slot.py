"""What the reducer knows of one parameter."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from .channel import Channel


class Placement(NamedTuple):
    """A place in a flat group that is cut into equal partitions, one per rank, wherever the cuts fall."""

    group: int
    offset: int
    partition_size: int


@dataclass(eq=False, repr=False)
class Slot:
    """The window's gradient is `store`, once `filled`, plus the mean over ranks of `local`.

    A rank owns the r-th of `channel.size` equal chunks of the flattened gradient, unless `placement` says otherwise.
    """

    name: str
    param: torch.Tensor
    shape: torch.Size
    channel: Channel
    divisor: float
    comm_dtype: torch.dtype
    accum_dtype: torch.dtype
    placement: Placement | None = None
    replicated: bool = False

    # The whole gradient if replicated; else what this rank owns, padded to a full chunk where chunks are equal.
    store: torch.Tensor | None = None
    filled: bool = False
    local: torch.Tensor | None = None
    micro_step: int = 0  # of the latest addition to `local`
    arrival: int = 0  # that addition's number among the window's on this rank
    index: int = field(init=False, default=0)

    def __post_init__(self) -> None:
        self.numel = self.shape.numel()
        self.chunk = -(-self.numel // self.channel.size)
        self.start, self.stop = self.range_of(self.channel.rank)

    def range_of(self, rank: int) -> tuple[int, int]:
        if self.placement is None:
            start, size = rank * self.chunk, self.chunk
        else:
            _, offset, size = self.placement
            start = rank * size - offset
        return min(max(start, 0), self.numel), min(max(start + size, 0), self.numel)

    def own_part(self) -> torch.Tensor:
        """This rank's elements of `store`, for reading."""
        assert self.store is not None
        if self.replicated:
            return self.store.reshape(-1)[self.start : self.stop]
        return self.store if self.store.numel() == self.stop - self.start else self.store[: self.stop - self.start]
