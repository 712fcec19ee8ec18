"""Backward passes that this engine's `backward` did not start, so that it has not scaled their loss.

In `loss.backward()` DeepSpeed divides by the accumulation steps at the engine's outputs. That misses a term of the loss
that reaches the weights another way, such as a regulariser or a gradient penalty, and counts twice for one that passes
twice. So we divide at the weights.
"""

import functools
import weakref
from typing import Any

import torch

from ..errors import WindowError
from ..gradients.window import Window, after_this_backward, hookable
from ..reduction.slot import Slot

MUST_SCALE = "use engine.backward(loss) or engine.scale(loss).backward()"


class DirectBackward:
    def __init__(self, window: Window) -> None:
        self._window = window
        self._hooks: list[Any] = []
        self._divisor = 1.0
        self._is_expected, self._has_happened = True, False
        # Arrivals before backward has reached an output. Without the hooks, their gradients are not known.
        self._early: list[tuple[Slot, torch.Tensor | None]] = []
        self._unscaled: dict[Slot, None] = {}

    def expect(self, steps: int) -> None:
        """A forward pass begins."""
        if steps != 1 and self._is_expected:
            self._watch()
        self._forget_early()

    def leave_to_engine(self) -> None:
        """Programs that use only `engine.backward` do not pay for the hooks."""
        self._divisor = 1
        if not self._has_happened:
            self.stop_watching()

    def stop_watching(self) -> None:
        self._is_expected = False
        while self._hooks:
            self._hooks.pop().remove()

    @torch.no_grad()
    def begin(self, divisor: float) -> None:
        self._divisor, early, self._early = divisor, self._early, []
        for slot, _ in early:
            self._unscaled.pop(slot, None)
        if divisor == 1:
            return
        self._is_expected = self._has_happened = True
        self._watch()
        for slot, grad in early:
            if grad is None:
                self._window.in_backward = True
                raise WindowError(
                    f"This backward pass reached {slot.name} before the engine's outputs, and the engine, which has "
                    "seen only engine.backward so far, cannot scale that gradient now. Call engine.grads.discard(), "
                    "and start every backward pass the same way."
                )
            if slot.param.grad is not None:
                slot.param.grad.sub_(grad).add_(grad / divisor)

    def divide(self, index: int, grad: torch.Tensor | None) -> torch.Tensor | None:
        if grad is None or self._window.is_lent:
            return None
        if self._window.in_backward:
            return None if self._divisor == 1 else grad / self._divisor
        self._note_early(self._window.slots[index], grad)
        return None

    def note_stray_gradient(self, slot: Slot, is_scaled: bool) -> None:
        if slot.index >= len(self._hooks):
            self._note_early(slot, None)
        if not is_scaled:
            self._unscaled[slot] = None

    def check_scaled(self, call: str) -> None:
        """Checked late, because a program may well clear such gradients unused."""
        for slot in self._unscaled:
            if slot.param.grad is not None:
                raise WindowError(
                    f"{call} cannot go on: a backward pass outside the engine gave {slot.name} a gradient with no "
                    f"loss scale. Call engine.grads.discard(), and {MUST_SCALE}."
                )
        self._unscaled.clear()

    def forget(self) -> None:
        self._early.clear()
        self._unscaled.clear()

    def _watch(self) -> None:
        for slot in self._window.slots[len(self._hooks) :]:
            hook = functools.partial(_on_gradient, weakref.ref(self), slot.index)
            with hookable(slot.param):
                self._hooks.append(slot.param.register_hook(hook))

    def _note_early(self, slot: Slot, grad: torch.Tensor | None) -> None:
        if not self._early:
            after_this_backward(self._forget_early)
        self._early.append((slot, grad))

    def _forget_early(self) -> None:
        if torch._C._current_autograd_node() is None:  # or this is only a reentrant checkpoint's part of backward
            self._early.clear()


def _on_gradient(owner: "weakref.ref[DirectBackward]", index: int, grad: torch.Tensor | None) -> torch.Tensor | None:
    return None if (direct := owner()) is None else direct.divide(index, grad)
