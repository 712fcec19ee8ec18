"""Shards that lie in no engine's buffers: weights without an engine, and old values that the program has kept.

Note [Kept values]
After `old = p.data; p.data = new`, or when the program holds a `.grad` past the update, the old values live on. If any
rank refers to them, every rank copies its shard. It keeps that until a sweep finds that none does any more.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Protocol

import torch

from ..comm.group import CommGroup
from ..comm.ops import Kind, Op, Vote
from ..comm.rank_sync import RankSync
from ..comm.shard_server import ServedShards
from ..comm.streams import Streams
from ..comm.world import name_world, one_per_world
from ..lazy import Call, LazyTensor, Source
from .gather import gather_one, read_alone
from .layout import ShardLayout

_FEWEST_BETWEEN_SWEEPS = 16


class Holder(Protocol):
    def peek(self) -> torch.Tensor | None:
        """This rank's shard, for another thread."""


class LooseShards:
    """Serves the shards of its `holders`, and owns those of kept values. See Note [Kept values]."""

    def __init__(self, group: CommGroup, device: torch.device) -> None:
        self._rank_sync, self.streams = RankSync.of(group), Streams(device)
        self.holders: weakref.WeakValueDictionary[int, Holder] = weakref.WeakValueDictionary()
        self._shards: dict[int, _Shard] = {}
        self._kept: weakref.WeakValueDictionary[int, Kept] = weakref.WeakValueDictionary()
        self._until_sweep = _FEWEST_BETWEEN_SWEEPS
        self.served = ServedShards("a weight or a kept tensor", self.streams, self._look_up, None)
        self._rank_sync.presence.shard_server.add(self.served, device)
        self._rank_sync.check(Op(Kind.START))  # from here on, the ranks can ask each other
        self.served.publish()

    @staticmethod
    def of(group: CommGroup, device: torch.device) -> "LooseShards":
        """All ranks must come to the first call."""
        name_world(device)
        return one_per_world((LooseShards, group.hosts), lambda: LooseShards(group, device))

    @torch.inference_mode(False)
    @torch.no_grad()
    def read(self, op: Op, layout: ShardLayout, own: torch.Tensor) -> torch.Tensor:
        """Gathers the tensor that is served as `op.digest`, with the other ranks or without them."""
        if Vote.ALONE not in self._rank_sync.check(op, Vote.OPTIONAL | Vote.READS).votes:
            return gather_one(layout, own, own.device)
        return read_alone({op.digest: layout}, [own], self.served, self._rank_sync, own.device, own.dtype)[0]

    def keep(self, name: str, serial: object, layout: ShardLayout, own: torch.Tensor) -> "Kept":
        """`serial` tells these values from earlier ones of that name, alike on all ranks."""
        op = Op(Kind.READ, f"an operator on an earlier {name}", serial)
        self.holders[op.digest] = self._shards[op.digest] = _Shard(own, self.streams)
        kept = Kept(f"an earlier {name}", layout.shape, functools.partial(self.read, op, layout, own))
        self._kept[op.digest] = kept
        return kept

    def is_holding(self) -> bool:
        return bool(self._kept)

    def sweep(self, is_any_holding: bool = True) -> None:
        """On all ranks."""
        held = set().union(*self._rank_sync.collect(list(self._kept))) if is_any_holding else set()
        self._shards = {number: shard for number, shard in self._shards.items() if number in held}
        self._until_sweep = max(len(held), _FEWEST_BETWEEN_SWEEPS)

    def sweep_at_times(self) -> None:
        """On all ranks, for programs that make no updates. The cost stays in proportion to the calls."""
        self._until_sweep -= 1
        if not self._until_sweep:
            self.sweep()

    def _look_up(self, number: int) -> torch.Tensor | None:
        return None if (holder := self.holders.get(number)) is None else holder.peek()


class _Shard:
    def __init__(self, own: torch.Tensor, streams: Streams) -> None:
        self.own, self._copied = own, streams.record() if streams.exist else None

    def peek(self) -> torch.Tensor:
        if self._copied is not None:
            self._copied.synchronize()
        return self.own


class Kept(Source):
    """Values that others have replaced while the program still refers to them.

    From the first write on it owns the whole tensor, since only this rank may hold it.
    """

    def __init__(self, name: str, shape: torch.Size, gather: Callable[[], torch.Tensor]) -> None:
        self.name, self.shape, self._gather = name, shape, gather
        self._whole: torch.Tensor | None = None

    def read(self) -> torch.Tensor:
        return self._gather() if self._whole is None else self._whole

    @contextlib.contextmanager
    def editing(self, call: Call, needs_values: bool) -> Iterator[torch.Tensor]:
        self._whole = self.read()
        yield self._whole

    def keep(self, whole: torch.Tensor) -> None:
        self._whole = whole

    def rebind(self, lazy: LazyTensor, value: torch.Tensor) -> None:
        lazy.become(value)
