"""This rank's unreduced gradients, from their arrival in `.grad` until a bucket takes them."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from .._torch import is_sole_owner, without_function_modes, without_graph, zero_each
from ..comm.context import CommContext
from .layout import ShardLayout
from .reduced_grads import ReducedGrads


class Arrival(NamedTuple):
    micro_step: int
    number: int  # among that backward pass's on this rank


_PASS = 1 << 32  # an `Arrival` is kept as one number, which is quicker to make


class Reading:
    """Sums of squares that kernels take of some local gradients on their way. They stay on the device until needed.

    The same gradients share one reading in all of a window's passes, so a long window does not grow.
    """

    def __init__(self, layouts: Sequence[ShardLayout], share: float, device: torch.device) -> None:
        self.layouts = layouts
        self.share = share  # what turns a gradient as it was sent into its part of the mean; 0 for a running sum
        self.squares = torch.zeros(len(layouts), dtype=torch.float64, device=device)
        self._arrivals: list[int | None] = []
        self._last_clean_start: torch.Tensor | None = None  # the latest micro-step that began with a finite sum

    def prepare(self, arrivals: dict[ShardLayout, int], micro_step: int) -> None:
        if not self._arrivals:
            self._arrivals = list(map(arrivals.get, self.layouts))
            return
        if self._last_clean_start is None:
            self._last_clean_start = torch.zeros_like(self.squares)
        self._last_clean_start.masked_fill_(self.squares < math.inf, micro_step)

    def restart(self) -> torch.Tensor:
        """For the next window. Returns what is to be zeroed."""
        self._arrivals, self._last_clean_start = [], None
        return self.squares

    def nonfinite(self) -> Iterator[tuple[ShardLayout, Arrival]]:
        """Waits for the device."""
        starts = None if self._last_clean_start is None else self._last_clean_start.tolist()
        for position in (~self.squares.isfinite()).nonzero().flatten().tolist():
            first, number = divmod(self._arrivals[position] or 0, _PASS)
            yield self.layouts[position], Arrival(max(first, int(starts[position])) if starts else first, number)


def _taken_out(layouts: Iterable[ShardLayout]) -> list[tuple[ShardLayout, torch.Tensor]]:
    found = []
    with without_function_modes():  # which is quicker for lazy parameters
        for layout in layouts:
            if (grad := layout.param.grad) is not None:
                layout.param.grad = None
                found.append((layout, grad))
    return found


class LocalGrads:
    """Owns the local sums. Sets of them are bit sets, by `ShardLayout.index`."""

    def __init__(self, comm: CommContext, reduced: ReducedGrads) -> None:
        self._comm, self._reduced = comm, reduced
        self._sums: dict[ShardLayout, torch.Tensor] = {}
        self._latest: dict[ShardLayout, int] = {}
        self.arrived: dict[ShardLayout, None] = {}  # gradients that still lie in `.grad`, in order
        self.arrived_numel = self._clock = self.micro_step = 0
        self.held = 0  # those that have a sum
        self.ready = 0  # those of them that this backward pass has added to; the others may still gain some
        self.readings: dict[object, Reading] = {}
        self._spare: dict[object, Reading] = {}  # the last window's

    def begin_backward(self, micro_step: int) -> None:
        self.micro_step, self._clock = micro_step, micro_step * _PASS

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
            self.held |= layout.bit
        return self._sums[layout]

    def note_arrival(self, layout: ShardLayout) -> None:
        if layout not in self.arrived:
            self.arrived[layout] = None
            self.arrived_numel += layout.numel
            self._latest[layout] = self._clock = self._clock + 1

    def absorb(self, for_keeps: bool) -> None:
        self.take(self.arrived, for_keeps)
        self.arrived.clear()
        self.arrived_numel = 0

    @without_graph
    def take(self, layouts: Iterable[ShardLayout], for_keeps: bool) -> None:
        """Move gradients from `.grad` into the sums. Unless they are `for_keeps`, a bucket is about to take them."""
        sums, kernels, taken = self._sums, self._comm.kernels, 0
        adopted: list[ShardLayout] = []
        moves: dict[bool, dict[ShardLayout, torch.Tensor]] = {False: {}, True: {}}  # by whether they add
        for layout, grad in _taken_out(layouts):
            if grad.is_sparse or grad.requires_grad:
                grad = grad.detach().to_dense()
            taken |= layout.bit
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
                squares = self.read(list(grads), share=0) if for_keeps else None  # else the flatten pass does
                kernels.transfer(list(grads.values()), [sums[layout] for layout in grads], 1.0, add, squares)
        if adopted and for_keeps:
            kernels.measure([sums[layout] for layout in adopted], self.read(adopted, share=0))

    def read(self, layouts: Sequence[ShardLayout], share: float) -> torch.Tensor:
        """Where a kernel is to add their sums of squares."""
        if (reading := self.readings.get(key := (share, *layouts))) is None:
            spare = self._spare.pop(key, None)
            reading = self.readings[key] = spare or Reading(layouts, share, self._comm.device)
        reading.prepare(self._latest, self.micro_step)
        return reading.squares

    def release(self, layouts: Sequence[ShardLayout], mask: int) -> list[torch.Tensor | None]:
        """`mask` has their bits."""
        self.held &= ~mask
        self.ready &= ~mask
        return list(map(self._sums.pop, layouts, itertools.repeat(None)))

    def clear(self) -> None:
        if self.readings:
            self._spare, self.readings = self.readings, {}
            zero_each([reading.restart() for reading in self._spare.values()])
        for state in (self._sums, self._latest, self.arrived):
            state.clear()
        self.arrived_numel = self.held = self.ready = 0
        self._clock = self.micro_step * _PASS
