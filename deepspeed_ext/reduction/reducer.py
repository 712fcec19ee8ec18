"""The one reducer that all stages, reads and probes share.

Note [Rounds]
Ranks may produce gradients for different parameters, in any order and any number of times. So a reduction starts
with a check, in which each rank names the gradients that it holds. The union, in the layouts' order, is the plan:
every rank cuts it into the same buckets and sends zeros for what it lacks. A rank calls a round when it has a bucket's
worth, and a rank that has finished its backward pass attends rounds until all have. Nothing waits for an unused
parameter, and one that arrives again is reduced again.

If backward runs other collectives among the same ranks, a rank that called a round on its own could wait for one that
is waiting for it. Such a reducer is `paced`: it calls rounds only at points that all ranks pass in the same order.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import torch

from ..comm.context import CommContext
from ..comm.group import Wait
from ..comm.ops import Kind, Op, Vote
from .bucket import Bucket, fill_buckets
from .layout import ShardLayout
from .local_grads import LocalGrads
from .reduced_grads import ReducedGrads, Stores

REDUCE, _REDUCE_MIDWAY = Op(Kind.REDUCE), Op(Kind.REDUCE_MIDWAY)


class Observer(Protocol):
    """Sees, and may change, a bucket between its reduction and the stores. Must not raise."""

    def op(self) -> Op | None:
        """What must be the same on all ranks."""

    def wants_wholes(self, bucket: Bucket) -> bool: ...
    def see_parts(self, bucket: Bucket, flat: torch.Tensor, scale: float) -> None: ...
    def see_wholes(self, bucket: Bucket, flat: torch.Tensor, scale: float) -> None: ...


class _InFlight(NamedTuple):
    bucket: Bucket
    flat: torch.Tensor
    wait: Wait
    scale: float  # what is left of the averaging
    is_whole: bool  # on every rank, once it has arrived
    observer: Observer | None


class Reducer:
    """Owns a window's gradients: each is its `reduced` part, plus the mean over ranks of its `local` part."""

    def __init__(self, comm: CommContext, storage: Stores) -> None:
        self.comm, self.kernels = comm, comm.kernels
        self.layouts: list[ShardLayout] = []
        self.reduced = ReducedGrads(comm, storage)
        self.local = LocalGrads(comm, self.reduced)
        self.buckets_reduced = 0
        self.syncing = False  # gradients are reduced as they arrive
        self._observer: Observer | None = None
        self._paced_numel = 0
        self._in_flight: _InFlight | None = None
        self._buffers: dict[tuple[str, torch.dtype], torch.Tensor] = {}
        self._plans: dict[int, list[Bucket]] = {}
        self._planned = 0

    def add(self, layouts: list[ShardLayout]) -> None:
        self.layouts += layouts
        assert all(layout.index == index for index, layout in enumerate(self.layouts))

    def begin(self, sync: bool, observer: Observer | None) -> None:
        self.syncing, self._observer = sync, observer

    def begin_backward(self, micro_step: int) -> None:
        self.local.micro_step = micro_step

    def hold_back(self) -> None:
        """The end of a backward pass that does not reduce."""
        self.local.absorb(for_keeps=True)

    def arrive(self, layout: ShardLayout) -> None:
        """Called when autograd has added to `.grad`, which stays there for hooks that come after ours."""
        local = self.local
        if local.arrived and local.arrived_numel + layout.numel > self.comm.bucket_size:
            if not self.syncing:
                local.absorb(for_keeps=True)
            elif not self.comm.paced:
                self._round(REDUCE, Vote.IN_BACKWARD)
        local.note_arrival(layout)

    def pace(self, numel: int) -> None:
        """A point that all ranks pass, after which about `numel` more elements of gradient will arrive."""
        if not self.syncing:
            return
        if self._paced_numel and self._paced_numel + numel > self.comm.bucket_size:
            self._paced_numel = 0
            self._round(_REDUCE_MIDWAY, Vote.IN_BACKWARD)
        self._paced_numel += numel

    def set_aside(self, layout: ShardLayout) -> None:
        """Take one arrival out of `.grad` at once. It still counts towards the bucket."""
        self.local.take([layout], for_keeps=not self.syncing)

    def flush(self, op: Op, votes: Vote) -> Vote:
        """Reduce all that any rank holds."""
        self._paced_numel = 0
        try:
            while Vote.IN_BACKWARD in (union := self._round(op, votes)):
                pass
            self._wait_and_copy_out()
        finally:
            self.syncing = False
        return union

    @torch.no_grad()
    def own_parts(self, bucket: Bucket, with_local: bool) -> list[torch.Tensor]:
        """This rank's parts of the gradients. Local ones are reduced into a copy, and stay as they are."""
        if not with_local:
            return list(map(self.reduced.own_part, bucket.layouts))
        flat = torch.empty(bucket.numel, dtype=torch.float32, device=self.comm.device)
        self.kernels.flatten(
            self.local.or_zeros(bucket.layouts), flat, bucket.rows, 1 / bucket.layouts[0].divisor, None
        )
        bucket.group.reduce(flat, bucket.runs, flat.new_empty)()
        parts = bucket.own_parts(flat)
        for layout, part in zip(bucket.layouts, parts, strict=True):
            if self.reduced.get(layout) is not None:
                part.add_(self.reduced.own_part(layout).to(flat.device))
        return parts

    @torch.no_grad()
    def overwrite(self, wholes: dict[ShardLayout, torch.Tensor], scale: float) -> None:
        """Each rank takes its own part from its own copy."""
        device = self.comm.device
        for bucket in fill_buckets(wholes, self.comm.bucket_size):
            flat = torch.empty(bucket.numel, dtype=torch.float32, device=device)
            values = [wholes[layout].detach().to_dense().to(device, torch.float32) for layout in bucket.layouts]
            self.kernels.flatten(values, flat, bucket.rows, 1.0, None)
            if bucket.replicated:
                bucket.group.all_gather(flat, bucket.runs)()
            self.local.release(bucket.layouts)
            self.reduced.forget(bucket.layouts)
            self.reduced.provide(bucket.layouts)
            self.reduced.add(bucket, flat, scale)

    def clear(self) -> None:
        """Forget the window. A bucket under way is seen through first, because the other ranks count on it."""
        self._wait_and_copy_out()
        self.local.clear()
        self.reduced.forget(self.layouts)
        self.syncing, self._paced_numel = False, 0

    def release_buffers(self) -> None:
        self._buffers.clear()

    @torch.no_grad()
    def _round(self, op: Op, votes: Vote) -> Vote:
        """See Note [Rounds]."""
        local, rank_sync, count = self.local, self.comm.rank_sync, len(self.layouts)
        local.absorb(for_keeps=False)
        if self._observer is not None:
            votes |= Vote.HOOKS_BUCKETS
            if (observing := self._observer.op()) is not None:
                rank_sync.log(observing)
        is_in_backward = Vote.IN_BACKWARD in votes
        union, members = rank_sync.check(op, votes, local.ready if is_in_backward else local.held, count)
        if Vote.HOOKS_BUCKETS in union and Vote.IN_BACKWARD in union:  # a hook must not get a gradient in instalments
            members &= ~rank_sync.check(op, Vote.NONE, members & ~local.ready if is_in_backward else 0, count).members
        for bucket in self._plan(members):
            self._wait_and_copy_out()
            self._launch(bucket, is_observed=Vote.HOOKS_BUCKETS in union)
        return union

    def _plan(self, members: int) -> list[Bucket]:
        if members not in self._plans:
            layouts = [self.layouts[index] for index in _set_bits(members)]
            self._planned += len(layouts)
            if self._planned > 4 * len(self.layouts):  # paths change from step to step
                self._plans, self._planned = {}, len(layouts)
            self._plans[members] = fill_buckets(layouts, self.comm.bucket_size)
        return self._plans[members]

    def _launch(self, bucket: Bucket, is_observed: bool) -> None:
        first, group, layouts = bucket.layouts[0], bucket.group, bucket.layouts
        before = self.comm.predivide or first.divisor
        flat = self._buffer("flat", first.comm_dtype, bucket.numel)
        self.kernels.flatten(
            self.local.or_zeros(layouts), flat, bucket.rows, 1 / before, self.local.read(layouts, True)
        )
        self.reduced.provide(layouts, self.local.release(layouts))
        if is_whole := bucket.replicated and not is_observed and not group.uses_sends(flat):
            wait = group.all_reduce(flat)
        else:
            wait = group.reduce(flat, bucket.runs, functools.partial(self._buffer, "inbox", first.comm_dtype))
        self._in_flight = _InFlight(bucket, flat, wait, before / first.divisor, is_whole, self._observer)
        self.buckets_reduced += 1

    @torch.no_grad()
    def _wait_and_copy_out(self) -> None:
        in_flight, self._in_flight = self._in_flight, None
        if in_flight is None:
            return
        bucket, flat, wait, scale, is_whole, observer = in_flight
        wait()
        if observer is not None:
            observer.see_parts(bucket, flat, scale)
            if observer.wants_wholes(bucket):
                bucket.group.all_gather(flat, bucket.runs)()
                observer.see_wholes(bucket, flat, scale)
        if bucket.replicated and not is_whole:
            # Last, so that the replicas stay equal whatever an observer did.
            bucket.group.all_gather(flat, bucket.runs)()
        self.reduced.add(bucket, flat, scale)

    def _buffer(self, purpose: str, dtype: torch.dtype, numel: int) -> torch.Tensor:
        # Fresh CPU memory costs a page fault per page, so it is kept; accelerators have a caching allocator.
        if self.comm.device.type != "cpu":
            return torch.empty(numel, dtype=dtype, device=self.comm.device)
        key = (purpose, dtype)
        if key not in self._buffers or self._buffers[key].numel() < numel:
            self._buffers.pop(key, None)
            self._buffers[key] = torch.empty(numel, dtype=dtype, device="cpu")
        return self._buffers[key][:numel]


def _set_bits(bits: int) -> Iterator[int]:
    digits = bin(bits)[:1:-1]
    index = digits.find("1")
    while index >= 0:
        yield index
        index = digits.find("1", index + 1)
