"""What all of one engine's communication shares."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch

from ..ops.kernels import Kernels
from .group import CommGroup
from .rank_sync import RankSync
from .streams import Streams


@dataclass(frozen=True)
class CommContext:
    group: CommGroup  # all ranks that hold this part of the model
    device: torch.device
    streams: Streams
    kernels_for: Callable[[torch.device], Kernels]
    bucket_size: int
    paced: bool = False  # see Note [Rounds] in reduction/reducer.py
    predivide: float | None = None  # the part of the averaging to do before the sum, if not all of it
    call_timeout: float | None = None

    @functools.cached_property
    def rank_sync(self) -> RankSync:
        return RankSync.of(self.group)

    @functools.cached_property
    def kernels(self) -> Kernels:
        return self.kernels_for(self.device)
