"""What all of one engine's communication shares."""

import enum
import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch

from ..ops.kernels import Kernels
from .group import CommGroup
from .rank_sync import RankSync
from .streams import Streams


class Pacing(enum.Enum):
    """When a reducer may call a round in backward. See Note [Rounds] in reduction/reducer.py."""

    FREE = enum.auto()
    PACED = enum.auto()
    FREE_IF_QUIET = enum.auto()  # paced unless the last backward pass ran no collectives but ours


@dataclass(frozen=True)
class CommContext:
    group: CommGroup  # all ranks that hold this part of the model
    engine_number: int  # one backward pass can run the reductions of several engines
    device: torch.device
    streams: Streams
    kernels_for: Callable[[torch.device], Kernels]
    bucket_size: int
    pacing: Pacing
    predivide: float | None = None  # the part of the averaging to do before the sum, if not all of it
    call_timeout: float | None = None
    overlaps: bool = True  # or computation waits for each collective as soon as it has started

    @functools.cached_property
    def rank_sync(self) -> RankSync:
        return RankSync.of(self.group)

    @functools.cached_property
    def kernels(self) -> Kernels:
        return self.kernels_for(self.device)
