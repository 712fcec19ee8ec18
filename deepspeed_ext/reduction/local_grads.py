"""This rank's unreduced gradients, from their arrival in `.grad` until a bucket takes them."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from .._torch import is_sole_owner
from ..comm.context import CommContext
from .layout import ShardLayout
from .reduced_grads import ReducedGrads


class Arrival(NamedTuple):
    micro_step: int
    number: int  # among the window's on this rank


class Reading(NamedTuple):
    """Sums of squares that a kernel took of local gradients on its way. They stay on the device until needed."""

    layouts: Sequence[ShardLayout]
    arrivals: list[Arrival]
    squares: torch.Tensor
    sent: bool  # taken while flattening; otherwise of a running sum


class LocalGrads:
    """Owns the local sums. Sets of them are bit sets, by `ShardLayout.index`."""

    def __init__(self, comm: CommContext, reduced: ReducedGrads) -> None:
        self._comm, self._reduced = comm, reduced
        self._sums: dict[ShardLayout, torch.Tensor] = {}
        self._latest: dict[ShardLayout, Arrival] = {}
        self.arrived: dict[ShardLayout, None] = {}  # gradients that still lie in `.grad`, in order
        self.arrived_numel = self._arrivals = self.micro_step = 0
        self.held = 0  # those that have a sum
        self.ready = 0  # those of them that this backward pass has added to; the others may still gain some
        self.readings: list[Reading] = []

    def get(self, layout: ShardLayout) -> torch.Tensor | None:
        return self._sums.get(layout)

    def or_zeros(self, layouts: Iterable[ShardLayout]) -> list[torch.Tensor]:
        sums, device = self._sums, self._comm.device
        return [
            sums[each] if each in sums else torch.zeros(each.numel, dtype=each.comm_dtype, device=device)
            for each in layouts
        ]

    def for_writing(self, layout: ShardLayout) -> torch.Tensor:
        if layout not in self._sums:
            self._sums[layout] = torch.zeros(layout.shape, dtype=layout.accum_dtype, device=self._comm.device)
            self.held |= 1 << layout.index
        return self._sums[layout]

    def note_arrival(self, layout: ShardLayout) -> None:
        if layout not in self.arrived:
            self.arrived[layout] = None
            self.arrived_numel += layout.numel
            self._arrivals += 1
            self._latest[layout] = Arrival(self.micro_step, self._arrivals)

    def absorb(self, for_keeps: bool) -> None:
        self.take(self.arrived, for_keeps)
        self.arrived.clear()
        self.arrived_numel = 0

    @torch.no_grad()
    def take(self, layouts: Iterable[ShardLayout], for_keeps: bool) -> None:
        """Move gradients from `.grad` into the sums. Unless they are `for_keeps`, a bucket is about to take them."""
        sums, kernels, taken = self._sums, self._comm.kernels, 0
        adopted: list[ShardLayout] = []
        moves: dict[bool, dict[ShardLayout, torch.Tensor]] = {False: {}, True: {}}  # by whether they add
        for layout in layouts:
            grad, layout.param.grad = layout.param.grad, None
            if grad is None:
                continue
            if grad.is_sparse or grad.requires_grad:
                grad = grad.detach().to_dense()
            taken |= 1 << layout.index
            if layout in sums:
                if not is_sole_owner(sums[layout]) and not for_keeps and not self._reduced.is_in(layout, sums[layout]):
                    sums[layout] = sums[layout].clone()
                moves[True][layout] = grad
            elif not for_keeps or (grad.dtype == layout.accum_dtype and is_sole_owner(grad)):
                sums[layout] = grad
                adopted.append(layout)
            else:
                idle = self._reduced.idle_whole(layout)
                sums[layout] = torch.empty_like(grad, dtype=layout.accum_dtype) if idle is None else idle
                moves[False][layout] = grad
        self.held |= taken
        self.ready |= 0 if for_keeps else taken
        for add, grads in moves.items():
            if grads:
                squares = self.read(list(grads), sent=False) if for_keeps else None  # else the flatten pass does
                kernels.transfer(list(grads.values()), [sums[layout] for layout in grads], 1.0, add, squares)
        if adopted and for_keeps:
            kernels.measure([sums[layout] for layout in adopted], self.read(adopted, sent=False))

    def read(self, layouts: Sequence[ShardLayout], sent: bool) -> torch.Tensor:
        """Where a kernel is to put their sums of squares."""
        squares = torch.zeros(len(layouts), dtype=torch.float64, device=self._comm.device)
        never = Arrival(0, 0)
        self.readings.append(Reading(layouts, [self._latest.get(layout, never) for layout in layouts], squares, sent))
        return squares

    def release(self, layouts: Sequence[ShardLayout]) -> list[torch.Tensor | None]:
        remaining = ~sum(1 << layout.index for layout in layouts)
        self.held, self.ready = self.held & remaining, self.ready & remaining
        return [self._sums.pop(layout, None) for layout in layouts]

    def clear(self) -> None:
        for state in (self._sums, self._latest, self.arrived, self.readings):
            state.clear()
        self.arrived_numel = self._arrivals = self.held = self.ready = 0
