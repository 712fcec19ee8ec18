"""Slots that travel in one flat tensor, and where each one's elements lie in it."""

import itertools
from collections.abc import Callable, Iterable, Sequence

import torch

from ..ops.kernels import Kernels
from .channel import Run
from .slot import Slot

KernelsFor = Callable[[torch.device], Kernels]


class Bucket:
    """Equal chunks lie rank by rank, in rows. Placed slots lie whole, one after another, and `runs` has the owners."""

    def __init__(self, slots: Sequence[Slot]) -> None:
        first = slots[0]
        self.channel, self.replicated = first.channel, first.replicated
        placed = first.placement is not None
        self.slots = sorted(slots, key=lambda slot: slot.placement or ()) if placed else list(slots)
        self.rows = 1 if placed else self.channel.size
        self.widths = [slot.numel if placed else slot.chunk for slot in self.slots]
        *self.columns, self.row_length = itertools.accumulate(self.widths, initial=0)
        self.numel = self.rows * self.row_length
        self.runs = self._placed_runs() if placed else None
        # Where this rank's part of each slot begins, and how much room it has there.
        if placed:
            spans = zip(self.columns, self.slots, strict=True)
            self.own_spans = [(column + slot.start, slot.stop - slot.start) for column, slot in spans]
        else:
            row_start = self.channel.rank * self.row_length
            self.own_spans = [(row_start + at, width) for at, width in zip(self.columns, self.widths, strict=True)]
        self._own_stretches = self._join_own_spans()

    def _placed_runs(self) -> list[Run]:
        runs: list[Run] = []
        for column, slot in zip(self.columns, self.slots, strict=True):
            assert slot.placement is not None
            _, offset, size = slot.placement
            for owner in range(offset // size, (offset + slot.numel - 1) // size + 1):
                start, stop = slot.range_of(owner)
                begin = runs.pop().start if runs and runs[-1].owner == owner else column + start
                runs.append(Run(owner, begin, column + stop))
        return runs

    def _join_own_spans(self) -> list[tuple[int, int, list[Slot]]]:
        stretches: list[tuple[int, int, list[Slot]]] = []
        for slot, (start, room) in zip(self.slots, self.own_spans, strict=True):
            if room:
                begin, _, slots = stretches.pop() if stretches and stretches[-1][1] == start else (start, start, [])
                slots.append(slot)
                stretches.append((begin, start + room, slots))
        return stretches

    def own_parts(self, flat: torch.Tensor) -> list[torch.Tensor]:
        """Views of this rank's part of each slot, without padding."""
        spans = zip(self.slots, self.own_spans, strict=True)
        return [flat[start : start + slot.stop - slot.start] for slot, (start, _) in spans]

    def block(self, flat: torch.Tensor, position: int) -> torch.Tensor:
        """A view of one slot's rows, with padding."""
        column = self.columns[position]
        return flat.view(self.rows, self.row_length)[:, column : column + self.widths[position]]

    def unflatten_into_stores(self, flat: torch.Tensor, scale: float, kernels_for: KernelsFor) -> None:
        """Add the reduced `flat` to the stores; copy it to those that hold nothing of this window yet."""
        stretches = [(0, self.numel, self.slots)] if self.replicated else self._own_stretches
        rows = self.rows if self.replicated else 1
        for start, stop, slots in stretches:
            stores = [_store_of(slot) for slot in slots]
            filled = [slot.filled for slot in slots]
            if accumulate := any(filled):
                for store in itertools.compress(stores, (not was_filled for was_filled in filled)):
                    store.zero_()
            if all(store.device == flat.device for store in stores):
                kernels_for(flat.device).unflatten(flat[start:stop], stores, rows, scale, accumulate)
                continue
            for device, neighbours in itertools.groupby(stores, key=lambda store: store.device):  # offloaded
                targets = list(neighbours)
                stop = start + sum(store.numel() for store in targets)
                kernels_for(device).unflatten(_copy_to(flat[start:stop], device), targets, 1, scale, accumulate)
                start = stop
        for slot in self.slots:
            slot.filled = True


def _store_of(slot: Slot) -> torch.Tensor:
    assert slot.store is not None
    return slot.store


def _copy_to(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    if tensor.device == device:
        return tensor
    return torch.empty_like(tensor, device=device, pin_memory=device.type == "cpu").copy_(tensor)


def fill_buckets(slots: Iterable[Slot], capacity: int) -> list[Bucket]:
    """Deal slots, in order, into buckets of at most `capacity` elements, or of one larger slot."""
    groups: list[list[Slot]] = []
    filling: dict[object, tuple[list[Slot], int]] = {}
    for slot in slots:
        kind = (slot.channel, slot.comm_dtype, slot.divisor)
        group, numel = filling.get(kind, ([], 0))
        if not group or numel + slot.numel > capacity:
            group, numel = [], 0
            groups.append(group)
        group.append(slot)
        filling[kind] = (group, numel + slot.numel)
    return [Bucket(group) for group in groups]
