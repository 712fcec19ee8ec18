"""The one reducer that all stages and probes share.

Note [Rounds]
Ranks may produce gradients for different parameters, in any order and any number of times. So a reduction starts
with a meeting, in which each rank names the slots that it holds gradients for. The union, in slot order, is the
plan: every rank cuts it into the same buckets and sends zeros for what it lacks. A rank calls a round when it has a
bucket's worth, and a rank that has finished its backward pass attends rounds until all have. Nothing waits for an
unused parameter, and one that arrives again is reduced again.

If backward runs other collectives among the same ranks, a rank that called a round on its own could wait for one that
is waiting for it. Such a reducer is `paced`: it calls rounds only at points that all ranks pass in the same order.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import torch

from .agreement import Agreement
from .bucket import Bucket, KernelsFor, fill_buckets
from .channel import Wait
from .ledger import Ledger, Reading, is_sole_owner
from .slot import Slot

_STILL_IN_BACKWARD, _OBSERVED = 1, 2
FIRST_FREE_FLAG = 4


@dataclass(frozen=True)
class Wiring:
    """What the reducers of one engine have in common."""

    agreement: Agreement
    device: torch.device
    kernels_for: KernelsFor
    bucket_size: int
    paced: bool = False
    predivide: float | None = None  # the part of the averaging to do before the sum, if not all of it
    call_timeout: float | None = None


class Observer(Protocol):
    """Sees, and may change, a bucket between its reduction and the stores. Must not raise."""

    def signature(self) -> str:
        """What must be the same on all ranks."""

    def wants_wholes(self, bucket: Bucket) -> bool: ...
    def see_parts(self, bucket: Bucket, flat: torch.Tensor, scale: float) -> None: ...
    def see_wholes(self, bucket: Bucket, flat: torch.Tensor, scale: float) -> None: ...


@dataclass
class _Flight:
    bucket: Bucket
    flat: torch.Tensor
    wait: Wait
    scale: float  # what is left of the averaging
    is_shared: bool
    observer: Observer | None


class Reducer:
    def __init__(self, wiring: Wiring, allocate_stores: Callable[[], None]) -> None:
        self.slots: list[Slot] = []
        self._allocate_stores = allocate_stores
        self.wiring = wiring
        self.kernels = wiring.kernels_for(wiring.device)
        self.ledger = Ledger(self.kernels, wiring.device)
        self.observer: Observer | None = None
        self.buckets_reduced = 0
        self.micro_step = 0
        self.syncing = False
        self._paced_numel = 0
        self._flight: _Flight | None = None
        self._buffers: dict[tuple[str, torch.dtype], torch.Tensor] = {}
        self._plans: dict[int, list[Bucket]] = {}
        self._planned_slots = 0

    def add(self, slots: list[Slot]) -> None:
        for slot in slots:
            slot.index = len(self.slots)
            self.slots.append(slot)
        self._plans, self._planned_slots = {}, 0

    def arrive(self, slot: Slot) -> None:
        """Called when autograd has added to the slot's `.grad`, which stays there for hooks that come after ours."""
        ledger = self.ledger
        if ledger.arrived and ledger.arrived_numel + slot.numel > self.wiring.bucket_size:
            if not self.syncing:
                self.absorb(for_keeps=True)
            elif not self.wiring.paced:
                self._round("reduce gradients", _STILL_IN_BACKWARD)
        ledger.note_arrival(slot)

    def pace(self, numel: int) -> None:
        """A point that all ranks pass, after which about `numel` more elements of gradient will arrive."""
        if not self.syncing:
            return
        if self._paced_numel and self._paced_numel + numel > self.wiring.bucket_size:
            self._paced_numel = 0
            self._round("reduce gradients in the middle of backward", _STILL_IN_BACKWARD)
        self._paced_numel += numel

    @torch.no_grad()
    def absorb(self, for_keeps: bool) -> None:
        self.ledger.absorb(self.micro_step, for_keeps)

    @torch.no_grad()
    def set_aside(self, slot: Slot) -> None:
        """Take one arrival out of `.grad` at once. It still counts towards the bucket."""
        self.ledger.take([slot], self.micro_step, not self.syncing)

    def flush(self, action: str = "reduce gradients", flags: int = 0) -> int:
        """Reduce all that any rank holds. Returns the union of the ranks' `flags`."""
        self._paced_numel = 0
        while (union := self._round(action, flags)) & _STILL_IN_BACKWARD:
            pass
        self._land()
        return union

    def clear(self) -> None:
        """Forget the window. A bucket under way is seen through first, because the other ranks count on it."""
        self._land()
        self.ledger.clear()
        self.syncing, self._paced_numel = False, 0
        for slot in self.slots:
            slot.local, slot.filled = None, False

    def release_buffers(self) -> None:
        self._buffers.clear()

    @torch.no_grad()
    def _round(self, action: str, flags: int = 0) -> int:
        """See Note [Rounds]."""
        self.absorb(for_keeps=False)
        if self.observer is not None:
            action, flags = action + self.observer.signature(), flags | _OBSERVED
        ledger = self.ledger
        is_in_backward, meet = flags & _STILL_IN_BACKWARD, self.wiring.agreement.meet
        flags, members = meet(action, flags, ledger.ready if is_in_backward else ledger.held, len(self.slots))
        if flags & _OBSERVED and flags & _STILL_IN_BACKWARD:  # a hook must not get a gradient in instalments
            members &= ~meet(action, 0, members & ~ledger.ready if is_in_backward else 0, len(self.slots))[1]
        for bucket in self._plan(members):
            self._land()
            self._launch(bucket, observed=bool(flags & _OBSERVED))
        ledger.held, ledger.ready = ledger.held & ~members, ledger.ready & ~members
        return flags

    def _plan(self, members: int) -> list[Bucket]:
        if members not in self._plans:
            slots = [self.slots[index] for index in _set_bits(members)]
            self._planned_slots += len(slots)
            if self._planned_slots > 4 * len(self.slots):  # paths change from step to step
                self._plans, self._planned_slots = {}, len(slots)
            self._plans[members] = fill_buckets(slots, self.wiring.bucket_size)
        return self._plans[members]

    def _launch(self, bucket: Bucket, observed: bool) -> None:
        first, device, channel = bucket.slots[0], self.wiring.device, bucket.channel
        before = self.wiring.predivide or first.divisor
        flat = self._buffer("flat", first.comm_dtype, bucket.numel)
        reading = Reading.blank(bucket.slots, device, sent=True)
        self.kernels.flatten(local_gradients(bucket, device), flat, bucket.rows, 1 / before, reading.squares)
        self.ledger.readings.append(reading)
        self._allocate_stores()
        for slot in bucket.slots:
            if slot.store is None:
                slot.store = _whole_store(slot)
            slot.local = None
        if is_shared := bucket.replicated and not observed and not channel.uses_sends(flat):
            wait = channel.all_reduce(flat)
        else:
            wait = channel.reduce(flat, bucket.runs, functools.partial(self._buffer, "inbox", first.comm_dtype))
        self._flight = _Flight(bucket, flat, wait, before / first.divisor, is_shared, self.observer)
        self.buckets_reduced += 1

    @torch.no_grad()
    def _land(self) -> None:
        flight, self._flight = self._flight, None
        if flight is None:
            return
        bucket, flat, observer = flight.bucket, flight.flat, flight.observer
        flight.wait()
        if observer is not None:
            observer.see_parts(bucket, flat, flight.scale)
            if observer.wants_wholes(bucket):
                bucket.channel.share(flat, bucket.runs)()
                observer.see_wholes(bucket, flat, flight.scale)
        if bucket.replicated and not flight.is_shared:
            # Last, so that the replicas stay equal whatever an observer did.
            bucket.channel.share(flat, bucket.runs)()
        bucket.unflatten_into_stores(flat, flight.scale, self.wiring.kernels_for)

    def _buffer(self, purpose: str, dtype: torch.dtype, numel: int) -> torch.Tensor:
        # Fresh CPU memory costs a page fault per page, so it is kept; accelerators have a caching allocator.
        if self.wiring.device.type != "cpu":
            return torch.empty(numel, dtype=dtype, device=self.wiring.device)
        key = (purpose, dtype)
        if key not in self._buffers or self._buffers[key].numel() < numel:
            self._buffers.pop(key, None)
            self._buffers[key] = torch.empty(numel, dtype=dtype, device="cpu")
        return self._buffers[key][:numel]


def local_gradients(bucket: Bucket, device: torch.device) -> list[torch.Tensor]:
    return [
        torch.zeros(slot.numel, dtype=slot.comm_dtype, device=device) if slot.local is None else slot.local
        for slot in bucket.slots
    ]


def _whole_store(slot: Slot) -> torch.Tensor:
    """A replicated slot has no store until it needs one, and its spent local gradient can serve."""
    local = slot.local
    if local is not None and local.dtype == slot.accum_dtype and is_sole_owner(local):
        return local
    return torch.empty_like(slot.param, dtype=slot.accum_dtype)


def _set_bits(bits: int) -> Iterator[int]:
    digits = bin(bits)[:1:-1]
    index = digits.find("1")
    while index >= 0:
        yield index
        index = digits.find("1", index + 1)
