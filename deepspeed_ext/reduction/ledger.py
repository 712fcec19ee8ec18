"""This rank's unreduced gradients, from their arrival in `.grad` until a bucket takes them."""

from collections.abc import Iterable
from typing import NamedTuple

import torch

from ..ops.kernels import Kernels
from .slot import Slot


class Reading(NamedTuple):
    """Sums of squares that a kernel took of local gradients on its way. They stay on the device until needed."""

    slots: list[Slot]
    moments: list[tuple[int, int]]  # each slot's `micro_step` and `arrival`
    squares: torch.Tensor
    sent: bool  # taken while flattening; otherwise of a running sum

    @classmethod
    def blank(cls, slots: list[Slot], device: torch.device, sent: bool) -> "Reading":
        squares = torch.zeros(len(slots), dtype=torch.float64, device=device)
        return cls(slots, [(slot.micro_step, slot.arrival) for slot in slots], squares, sent)


def is_sole_owner(tensor: torch.Tensor) -> bool:
    """Autograd can hand two parameters views of one gradient; writing to either would change both."""
    return bool(torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) <= 2)


class Ledger:
    def __init__(self, kernels: Kernels, device: torch.device) -> None:
        self._kernels, self._device = kernels, device
        self.arrived: dict[Slot, None] = {}  # gradients that still lie in `.grad`, in order
        self.arrived_numel = self._arrivals = 0
        self.held = 0  # a bit for each slot that has a `local`
        self.ready = 0  # those of them that this backward pass has added to; the others may still gain some
        self.readings: list[Reading] = []

    def note_arrival(self, slot: Slot) -> None:
        if slot not in self.arrived:
            self.arrived[slot] = None
            self.arrived_numel += slot.numel
            slot.arrival = self._arrivals = self._arrivals + 1

    def absorb(self, micro_step: int, for_keeps: bool) -> None:
        self.take(self.arrived, micro_step, for_keeps)
        self.arrived.clear()
        self.arrived_numel = 0

    def take(self, arrivals: Iterable[Slot], micro_step: int, for_keeps: bool) -> None:
        """Move gradients from `.grad` into `local`. Unless they are `for_keeps`, a bucket is about to take them."""
        taken = 0
        adopted: list[Slot] = []
        moves: dict[bool, list[tuple[Slot, torch.Tensor]]] = {False: [], True: []}  # by whether they add
        for slot in arrivals:
            grad, slot.param.grad = slot.param.grad, None
            if grad is None:
                continue
            if grad.is_sparse or grad.requires_grad:
                grad = grad.detach().to_dense()
            slot.micro_step = micro_step
            taken |= 1 << slot.index
            if slot.local is not None:
                if not for_keeps and not is_sole_owner(slot.local) and slot.local is not slot.store:
                    slot.local = slot.local.clone()
                moves[True].append((slot, grad))
            elif not for_keeps or (grad.dtype == slot.accum_dtype and is_sole_owner(grad)):
                slot.local = grad
                adopted.append(slot)
            else:
                slot.local = self._accumulator(slot, grad)
                moves[False].append((slot, grad))
        self.held |= taken
        self.ready |= 0 if for_keeps else taken
        for add, pairs in moves.items():
            if pairs:
                slots, grads = [slot for slot, _ in pairs], [grad for _, grad in pairs]
                self._kernels.transfer(grads, [slot.local for slot in slots], 1.0, add, self._read(slots, for_keeps))
        if adopted and for_keeps:
            self._kernels.measure([slot.local for slot in adopted], self._read(adopted, for_keeps))

    def local_or_zeros(self, slot: Slot) -> torch.Tensor:
        if slot.local is None:
            slot.local = torch.zeros(slot.shape, dtype=slot.accum_dtype, device=self._device)
            self.held |= 1 << slot.index
        return slot.local

    def release(self, slot: Slot) -> None:
        slot.local = None
        self.held &= ~(1 << slot.index)

    def clear(self) -> None:
        self.arrived.clear()
        self.readings.clear()
        self.arrived_numel = self._arrivals = self.held = self.ready = 0

    @staticmethod
    def _accumulator(slot: Slot, grad: torch.Tensor) -> torch.Tensor:
        if slot.replicated and slot.store is not None and not slot.filled:
            return slot.store  # it is whole, and idle until the reduction
        return torch.empty_like(grad, dtype=slot.accum_dtype)

    def _read(self, slots: list[Slot], for_keeps: bool) -> torch.Tensor | None:
        if not for_keeps:
            return None  # the flatten pass reads them in a moment
        self.readings.append(Reading.blank(slots, self._device, sent=False))
        return self.readings[-1].squares
