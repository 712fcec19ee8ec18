"""Takes buckets from the local sums through a collective into the stores, several at a time on an accelerator."""

import collections
import functools
from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch

from .._torch import is_sole_owner, profiled, stretch_of, without_graph
from ..comm.context import CommContext
from ..comm.group import Wait
from ..comm.ops import Op
from .bucket import Bucket
from .local_grads import LocalGrads
from .reduced_grads import ReducedGrads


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
    finish: Wait
    is_own: bool = True  # or it is a dummy


class _Packing(NamedTuple):
    """The latest bucket's gradients, which a side stream may still be reading."""

    pack: Callable[[], None]  # holds them
    wait: Wait


class BucketQueue:
    """Owns the buckets in flight, and their memory."""

    def __init__(self, comm: CommContext, local: LocalGrads, reduced: ReducedGrads) -> None:
        self._comm, self._local, self._reduced = comm, local, reduced
        self._in_flight: collections.deque[_InFlight] = collections.deque()
        self._packing: _Packing | None = None
        self._early: list[tuple[Bucket, float, list[torch.Tensor]]] = []  # this rank's parts of those it stood in for
        self._buffers: dict[tuple[str, torch.dtype], torch.Tensor] = {}

    @profiled("reduce")
    def launch(self, bucket: Bucket, observer: Observer | None, any_rank_observes: bool) -> None:
        streams = self._comm.streams
        may_overlap = streams.exist and not any_rank_observes and not self._is_in_flight(bucket)
        self._finish(keep=2 * self._comm.bucket_size if may_overlap else None)
        self._reduced.apply_factor()
        flat, scale, pack = self._flatten(bucket)
        self._reduced.provide(bucket.layouts, self._local.release(bucket.layouts, bucket.mask))
        row = bucket.group.own_row(flat) if bucket.runs is None and not bucket.replicated else None
        start = functools.partial(self._start, bucket, flat, observer, any_rank_observes, scale, row)
        wait = start() if pack is None else self._pack_and(start, pack)
        finish: Wait = functools.partial(self._copy_out, wait, bucket, flat, scale, row)
        if streams.exist and observer is None and not any_rank_observes:  # hooks belong on the stream that computes
            try:
                finish = streams.run_beside(streams.reduce, finish)
            except torch.OutOfMemoryError as error:  # the collective has started, so this launch must not fail
                finish = functools.partial(_raise, error)
        self._in_flight.append(_InFlight(bucket, flat, finish))
        if not self._comm.overlaps:
            self.finish()

    def launch_zeros(self, bucket: Bucket, observer: Observer | None, any_rank_observes: bool) -> None:
        """For a rank that has not come to the backward pass which the others are running.

        Until it does, it may still clear its window. So its part of their gradients is kept apart.
        """
        self.finish()
        flat = self._buffer("flat", bucket.layouts[0].comm_dtype, bucket.numel).zero_()
        scale = self._divisor_before(bucket) / bucket.layouts[0].divisor
        wait = self._start(bucket, flat, observer, any_rank_observes, scale)

        def keep() -> None:
            wait()
            self._early.append((bucket, scale, [part.clone() for part in _kept_parts(bucket, flat)]))

        self._in_flight.append(_InFlight(bucket, flat, keep, is_own=False))
        if not self._comm.overlaps:
            self.finish()

    @torch.no_grad()
    def deliver_early_parts(self) -> None:
        while self._early:
            self._reduced.apply_factor()
            bucket, scale, parts = self._early.pop()
            flat = self._buffer("flat", bucket.layouts[0].comm_dtype, bucket.numel)
            for place, part in zip(_kept_parts(bucket, flat), parts, strict=True):
                place.copy_(part)
            self._reduced.provide(bucket.layouts)
            self._reduced.add(bucket, flat, scale)

    def drop_early_parts(self) -> None:
        self.finish()
        self._early.clear()

    def finish_own(self) -> None:
        """The other ranks may not finish a dummy of this rank's until it has come to them."""
        if all(each.is_own for each in self._in_flight):
            self.finish()

    @without_graph
    @profiled("finish reducing")
    def finish(self) -> None:
        self._finish(keep=None)

    def buffers(self) -> list[torch.Tensor]:
        return [*self._buffers.values(), *(each.flat for each in self._in_flight)]

    def release_buffers(self) -> None:
        self._buffers.clear()

    def _is_in_flight(self, bucket: Bucket) -> bool:
        """It would then share its squares."""
        return any(each.bucket.mask == bucket.mask for each in self._in_flight)

    def _finish(self, keep: int | None) -> None:
        """With `keep`, the latest bucket goes on, and as many elements of those before it."""
        in_flight = self._in_flight
        if self._packing is not None:
            self._packing.wait()
            self._packing = None
        while in_flight and (keep is None or sum(each.bucket.numel for each in list(in_flight)[:-1]) > keep):
            in_flight.popleft().finish()

    def _copy_out(self, wait: Wait, bucket: Bucket, flat: torch.Tensor, scale: float, row: torch.Tensor | None) -> None:
        wait()
        self._reduced.add(bucket, flat, scale, row)

    def _flatten(self, bucket: Bucket) -> tuple[torch.Tensor, float, Callable[[], None] | None]:
        """Returns the flat tensor, what is left of the averaging, and the kernel that is left for a side stream."""
        comm, layouts, first = self._comm, bucket.layouts, bucket.layouts[0]
        grads, dtype = self._local.or_zeros(layouts), first.comm_dtype
        before = self._divisor_before(bucket)
        squares = self._local.read(layouts, scale := before / first.divisor)
        if (
            before == 1
            and self._may_stay(bucket)
            and grads[0].dtype == dtype
            and grads[0].is_contiguous()
            and is_sole_owner(grads[0])
        ):
            flat = grads[0].view(-1)
            return flat, scale, functools.partial(comm.kernels.measure, [flat], squares)
        flat = self._buffer("flat", dtype, bucket.numel)
        arguments = grads, flat, bucket.rows, 1 / before, squares
        if comm.streams.exist and not first.replicated and all(map(is_sole_owner, grads)):  # nobody else writes them
            return flat, scale, functools.partial(comm.kernels.flatten, *arguments)
        comm.kernels.flatten(*arguments)
        return flat, scale, None

    def _may_stay(self, bucket: Bucket) -> bool:
        """A large gradient is reduced where it lies. It is then scaled afterwards, which fp16 has no range for."""
        first = bucket.layouts[0]
        is_large = first.numel == bucket.numel >= self._comm.bucket_size
        return is_large and first.comm_dtype != torch.float16 and not first.replicated

    def _divisor_before(self, bucket: Bucket) -> float:
        return self._comm.predivide or (1.0 if self._may_stay(bucket) else bucket.layouts[0].divisor)

    def _pack_and(self, start: Callable[[], Wait], pack: Callable[[], None]) -> Wait:
        streams, waits = self._comm.streams, []

        def pack_and_start() -> None:
            pack()
            waits.append(start())

        packed = streams.run_beside(streams.pack, pack_and_start)
        self._packing = _Packing(pack, packed)

        def wait() -> None:
            packed()
            waits[0]()

        return wait

    def _start(
        self,
        bucket: Bucket,
        flat: torch.Tensor,
        observer: Observer | None,
        any_rank_observes: bool,
        scale: float,
        row: torch.Tensor | None = None,
    ) -> Wait:
        group = bucket.group
        if is_whole := bucket.replicated and not any_rank_observes and not group.uses_sends(flat):
            reduced = group.all_reduce(flat)
        else:
            reduced = group.reduce(flat, bucket.runs, functools.partial(self._buffer, "inbox", flat.dtype), row)
        if observer is None and (is_whole or not bucket.replicated):
            return reduced

        def wait() -> None:
            reduced()
            if observer is not None:
                observer.see_parts(bucket, flat, scale)
                if observer.wants_wholes(bucket):
                    group.all_gather(flat, bucket.runs)()
                    observer.see_wholes(bucket, flat, scale)
            if bucket.replicated and not is_whole:
                # Last, so that the replicas stay equal whatever an observer did.
                group.all_gather(flat, bucket.runs)()

        return wait

    def _buffer(self, purpose: str, dtype: torch.dtype, numel: int) -> torch.Tensor:
        # Fresh CPU memory costs a page fault per page, so a bucket is kept; accelerators have a caching allocator.
        if self._comm.streams.exist or numel > 1.1 * self._comm.bucket_size:
            return torch.empty(numel, dtype=dtype, device=self._comm.device)
        key = (purpose, dtype)
        if key not in self._buffers or self._buffers[key].numel() < numel:
            self._buffers.pop(key, None)
            self._buffers[key] = torch.empty(numel, dtype=dtype, device="cpu")
        return stretch_of(self._buffers[key], 0, numel)


def _kept_parts(bucket: Bucket, flat: torch.Tensor) -> list[torch.Tensor]:
    return [flat] if bucket.replicated else [flat[start:stop] for start, stop, _ in bucket.own_stretches]


def _raise(error: Exception) -> None:
    raise error
