"""How the program reads and writes a weight that is not whole."""

import collections
import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from .. import _torch
from ..comm.group import Run
from ..comm.ops import Kind, Op, Vote
from ..comm.rank_sync import RankSync
from ..comm.world import one_per_world
from ..errors import UnsupportedError
from ..lazy import Call, LazyTensor, Source
from ..reduction.gather import gather_one
from ..reduction.loose_shards import Kept, LooseShards
from . import disk
from .weight import WEIGHT, LazyParameter, Weight

_MOST_CACHED = 2  # a loss in chunks comes back to its weight and its bias


class Provider:
    """Gathers weights for the program, and owns the last few that it has read."""

    def __init__(self) -> None:
        self._recent: collections.deque[Weight] = collections.deque()

    def cache(self, weight: Weight, whole: torch.Tensor | None = None) -> None:
        """Leaves the values of a partitioned weight in `weight.whole`. They are gathered unless they are given."""
        self.drop_recent(keep=_MOST_CACHED - 1)
        self._bring(weight, whole)
        self._recent.append(weight)

    def drop_recent(self, keep: int = 0) -> None:
        while len(self._recent) > keep:
            self._drop(self._recent.popleft())

    def is_in_pass(self) -> bool:
        return False

    def await_prefetches(self) -> None:
        """Before a write to a partition, whose old values they would bring."""

    def publish(self) -> None:
        """After a write to a partition, on all ranks."""
        raise NotImplementedError

    def _bring(self, weight: Weight, whole: torch.Tensor | None) -> None:
        raise NotImplementedError

    def _drop(self, weight: Weight) -> None:
        raise NotImplementedError


class Unowned(Provider):
    """For the weights that no engine has."""

    def __init__(self, shards: LooseShards) -> None:
        super().__init__()
        self.shards = shards

    @staticmethod
    def of(weight: Weight) -> "Unowned":
        shards = LooseShards.of(weight.layout.group, weight.home)
        return one_per_world((Unowned, shards), lambda: Unowned(shards))

    def publish(self) -> None:
        self.shards.served.publish()

    def _bring(self, weight: Weight, whole: torch.Tensor | None) -> None:
        access: Any = weight.access
        with torch.inference_mode(False), _torch.outside_func_transforms():
            weight.install(self.shards.read(access.op, weight.layout, access.own()) if whole is None else whole)
            weight.cover()

    def _drop(self, weight: Weight) -> None:
        if isinstance(weight.param, LazyParameter):
            weight.free()


class WeightAccess:
    """Owns the storage that a weight's lazy tensors share, and knows who gathers for it."""

    def __init__(self, weight: Weight) -> None:
        self._weight, self.name = weight, f"a weight of shape {tuple(weight.shape)}"
        self.op = Op(Kind.GATHER, weight.param.ds_id)
        self.engines_provider: Provider | None = None
        self._unowned: Any = None
        self._storage: Any = _nothing  # a weak reference, so it lives while the program refers to it
        self._storages = 0
        self._assigned: Any = _nothing, 0  # the tensor that was last assigned, weakly, and its version then

    @property
    def provider(self) -> Provider:
        return self.engines_provider or self._unowned

    def prepare(self) -> None:
        if self._unowned is None:
            self._unowned = unowned = Unowned.of(self._weight)
            unowned.shards.holders[self.op.digest] = self
            unowned.publish()

    def peek(self) -> torch.Tensor:
        return disk.peek(self._weight.param)

    def own(self) -> torch.Tensor:
        return disk.partition_of(self._weight.param).to(self._weight.home)

    def storage(self) -> "_Storage":
        if (storage := self._storage()) is None:
            self._storage = weakref.ref(storage := _Storage(self))
        return storage

    def leave_storage(self, is_held_elsewhere: bool = False) -> None:
        """The weight gets another storage. See Note [Kept values]."""
        weight, old, self._storage = self._weight, self._storage(), _nothing
        self._storages += 1
        if old is not None or is_held_elsewhere:
            own, serial = self.own().to(weight.dtype, copy=True), (weight.param.ds_id, self._storages)
            kept = self._unowned.shards.keep(self.name, serial, weight.layout, own)
            if old is not None:
                old.successor = kept

    def read(self) -> torch.Tensor:
        weight = self._weight
        self.check_assigned()
        if weight.whole is None:
            self.provider.cache(weight)
        return weight.whole if isinstance(weight.param, LazyParameter) else weight.param.data.contiguous()

    @contextlib.contextmanager
    def editing(self, span: slice, needs_values: bool) -> Iterator[torch.Tensor]:
        """Outside a pass all ranks must come, and the first rank's result counts, as it does when a model is built."""
        weight = self._weight
        if self._is_local():
            yield (whole := self.read())
            return self.keep(whole)
        is_missing = needs_values and weight.whole is None
        if Vote.LACKS_COPY in self._agree(Vote.LACKS_COPY if is_missing else Vote.NONE):
            whole = self._gather_together()
        elif weight.whole is None:
            whole = _torch.new_empty(weight.stored_dtype, weight.home, weight.shape)
        if weight.whole is None:
            self.provider.cache(weight, whole)
        try:
            yield weight.whole
        except BaseException:
            weight.free()
            raise
        self._spread(weight.whole, span)

    def keep(self, whole: torch.Tensor) -> None:
        weight = self._weight
        if weight.whole is None:
            self.provider.await_prefetches()
        if weight.whole is not None and not whole.is_set_to(cached := self.read()):
            cached.copy_(whole)
        if isinstance(weight.param, LazyParameter) or weight.whole is None:
            weight.store(whole)

    def assign(self, value: torch.Tensor) -> None:
        """Carries out `param.data = value`."""
        weight = self._weight
        if not value.numel():  # DeepSpeed's way to say that it is partitioned
            return
        weight.check_shape(value)
        is_lazy, self._assigned = isinstance(value, LazyTensor), (_nothing, 0)
        with torch.inference_mode(False):
            values = (value.gathered() if is_lazy else value.detach()).to(weight.home, copy=True).contiguous()  # type: ignore[attr-defined]
        if (old := self._storage()) is not None:
            old.end_loan()
        if is_local := self._is_local():
            if old is not None:  # other ranks may not come here, so this one keeps all of the old values
                with torch.inference_mode(False):
                    earlier = self.read().clone()
                old.successor, self._storage = Kept(f"an earlier {self.name}", weight.shape, lambda: earlier), _nothing
            self.keep(values)
        else:
            is_held = Vote.HAS_COPY in self._agree(Vote.NONE if old is None else Vote.HAS_COPY)
            self._unowned.shards.sweep_at_times()
            self.leave_storage(is_held)
            weight.convert(value.dtype, weight.device)
            self._spread(values, slice(0, values.numel()))
        if is_lazy and isinstance(source := value.source, Kept) and value.is_all:  # type: ignore[attr-defined]
            source.successor = self.storage()
        elif not is_lazy and not is_local and not value.is_inference():
            self._assigned, _assigned[self] = (weakref.ref(value), _torch.version_of(value)), None

    def check_assigned(self) -> None:
        reference, version = self._assigned
        if (value := reference()) is None:
            _assigned.pop(self, None)
        elif _torch.version_of(value) != version:
            self._assigned = _nothing, 0
            raise UnsupportedError(
                f"A tensor was assigned to the .data of {self.name} and changed afterwards. The ranks keep shards of "
                "its values from before. Assign it again, or write to the weight itself."
            )

    def _is_local(self) -> bool:
        """In a pass, what a rank holds depends on its path. So each keeps its own shard of its own result."""
        return not isinstance(self._weight.param, LazyParameter) or self.provider.is_in_pass()

    def _agree(self, votes: Vote) -> Vote:
        weight = self._weight
        return RankSync.of(weight.layout.group).require_all(Op(Kind.WRITE_TO, self.name, weight.param.ds_id), votes)

    @torch.inference_mode(False)
    def _gather_together(self) -> torch.Tensor:
        return gather_one(self._weight.layout, self.own(), self._weight.home)

    def _spread(self, whole: torch.Tensor, span: slice) -> None:
        weight, part = self._weight, whole.view(-1)[span]
        if part.numel():
            sent = part.to(weight.home)
            weight.layout.group.all_gather(sent, [Run(0, 0, sent.numel())])()
            part.copy_(sent)
        weight.store(whole, span)
        if whole is weight.whole:  # unless the partition has fewer digits
            weight.watch_again() if whole.dtype == weight.stored_dtype else weight.free()
        self.provider.publish()


def weight_of(param: Any) -> Weight:
    """For a ZeRO-3 parameter."""
    return vars(param).get(WEIGHT) or Weight(param, WeightAccess)


def _nothing() -> None:
    return None


_assigned: "weakref.WeakKeyDictionary[WeightAccess, None]" = weakref.WeakKeyDictionary()


def check_assignments() -> None:
    """Raises if the program has written to a tensor that it takes for a weight's storage."""
    for access in list(_assigned) if _assigned else ():
        access.check_assigned()


class _Storage(Source):
    def __init__(self, access: WeightAccess) -> None:
        self._access, self.name, self.shape = access, access.name, access._weight.shape

    def read(self) -> torch.Tensor:
        return self._access.read()

    def editing(self, call: Call, needs_values: bool) -> contextlib.AbstractContextManager[torch.Tensor]:
        return self._access.editing(call.span(self), needs_values)

    def keep(self, whole: torch.Tensor) -> None:
        self._access.keep(whole)

    def rebind(self, lazy: LazyTensor, value: torch.Tensor) -> None:
        lazy.become(value)
