"""`param.grad` between backward passes.

On stages 0 and 1 programs read and edit `.grad`, and the stage-0 optimizer takes it from there. So the window shows
its tensors in `.grad`, and on every stage takes back whatever it finds there.
"""

import torch

from ..errors import WindowError
from ..log import warn
from ..reduction.reducer import Reducer
from ..reduction.slot import Slot
from .storage import Storage


class Exposure:
    def __init__(self, reducer: Reducer, storage: Storage) -> None:
        self._reducer, self._storage = reducer, storage
        self._shown: dict[Slot, torch.Tensor] = {}
        self._versions: dict[Slot, int] = {}
        self._withheld: set[Slot] = set()  # set to None by the user, so the optimizer must skip them
        self._has_warned = False

    def show(self) -> None:
        if not self._storage.shows_local:
            return
        for slot in self._reducer.slots:
            tensor = slot.store if slot.filled and self._storage.shows_store else slot.local
            if tensor is not None and tensor.dtype == slot.param.dtype and slot not in self._withheld:
                slot.param.grad = self._shown[slot] = tensor
                self._versions[slot] = tensor._version

    def withdraw(self) -> None:
        for slot in self._shown:
            slot.param.grad = None
        self._shown.clear()

    def start_afresh(self) -> None:
        self.withdraw()
        self._withheld.clear()

    def stop_withholding(self, slot: Slot) -> None:
        self._withheld.discard(slot)

    def warn_if_zeroed(self) -> None:
        """Another backward pass begins, so whatever has cleared `.grad` did it in the middle of the window."""
        if self._has_warned:
            return
        for slot in self._withheld:
            self._warn_of_loss(slot)
        for slot, shown in self._shown.items():
            if slot.param.grad is None or (shown._version != self._versions[slot] and not shown.any()):
                self._warn_of_loss(slot)

    def take_back(self) -> bool:
        """Adopt changes to `.grad`. Returns whether there were any; new local gradients are left as arrivals."""
        changed = [slot for slot in self._reducer.slots if slot.param.grad is not self._shown.get(slot)]
        for slot in changed:
            shown, grad = self._shown.pop(slot, None), slot.param.grad
            if shown is not None and shown is slot.store:
                slot.param.grad = None
                slot.store, slot.filled = None if grad is None else grad.detach().to_dense(), grad is not None
                if grad is None:
                    self._withheld.add(slot)
                continue
            if shown is not None:
                self._reducer.ledger.release(slot)
            if grad is None:
                self._warn_of_loss(slot)
            else:
                self.stop_withholding(slot)
                self._reducer.ledger.note_arrival(slot)
        return bool(changed)

    def note_stray_gradient(self, slot: Slot) -> None:
        """Autograd added to `.grad` outside the engine. A reduced gradient there is now part local again."""
        if slot.store is None or self._shown.get(slot) is not slot.store:
            return
        if slot.divisor != slot.channel.size:
            raise WindowError(
                f"A backward pass outside the engine added to the reduced gradient of {slot.name}. Use engine.backward."
            )
        del self._shown[slot]
        slot.store, slot.filled = None, False

    def _warn_of_loss(self, slot: Slot) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(
                f"{slot.name}.grad was cleared in the middle of an accumulation window, so its earlier "
                "micro-batches are lost. engine.zero_grad() and model.zero_grad() would have kept them."
            )
