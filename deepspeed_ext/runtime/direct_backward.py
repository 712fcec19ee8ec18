"""Divides by the accumulation steps in a backward pass that the program starts itself, with `loss.backward()`.

DeepSpeed divides at the engine's outputs. That misses a term of the loss that reaches the weights another way, such as
a regulariser or a gradient penalty, and counts twice for one that passes twice. So we divide at the weights.
"""

import functools
import weakref
from typing import Any

import torch

from ..gradients.window import Window, after_this_backward


class DirectBackward:
    def __init__(self, window: Window) -> None:
        self._window = window
        self._hooks: list[Any] = []
        self._divisor = 1
        self._is_expected = True
        self._early: list[tuple[int, torch.Tensor]] = []  # arrivals before backward has reached an output

    def watch(self, steps: int) -> None:
        if steps == 1 or not self._is_expected:
            return
        for slot in self._window.slots[len(self._hooks) :]:
            was_trainable = slot.param.requires_grad
            hook = functools.partial(_on_gradient, weakref.ref(self), slot.index)
            self._hooks.append(slot.param.requires_grad_(True).register_hook(hook))
            slot.param.requires_grad_(was_trainable)

    def stop_watching(self) -> None:
        """Programs that use `engine.backward` do not pay for the hooks."""
        self._is_expected, self._divisor = False, 1
        while self._hooks:
            self._hooks.pop().remove()

    @torch.no_grad()
    def begin(self, steps: int) -> None:
        self._is_expected, self._divisor = True, steps
        self.watch(steps)
        while self._early:
            index, grad = self._early.pop()
            if (total := self._window.slots[index].param.grad) is not None:
                total.sub_(grad).add_(grad / steps)

    def divide(self, index: int, grad: torch.Tensor | None) -> torch.Tensor | None:
        if grad is None or self._window.is_lent:
            return None
        if self._window.in_backward:
            return grad / self._divisor
        if not self._early:
            after_this_backward(self._early.clear)
        self._early.append((index, grad))
        return None

    def forget(self) -> None:
        self._early.clear()


def _on_gradient(owner: "weakref.ref[DirectBackward]", index: int, grad: torch.Tensor | None) -> torch.Tensor | None:
    return None if (direct := owner()) is None else direct.divide(index, grad)
