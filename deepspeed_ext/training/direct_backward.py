"""Backward passes that this engine's `backward` did not start, so that it has not scaled their loss.

In `loss.backward()` DeepSpeed divides by the accumulation steps at the engine's outputs. That misses a term of the loss
that reaches the weights another way, such as a regulariser or a gradient penalty, and counts twice for one that passes
twice. So we divide at the weights.
"""

import enum
import functools
import weakref
from typing import Any

import torch

from .._torch import after_this_backward, current_node, inside_func_transform, may_be_in_function_forward
from ..errors import WindowError
from ..gradients.window import Window, hookable
from ..reduction.layout import ShardLayout

MUST_SCALE = "use engine.backward(loss) or engine.scale(loss).backward()"


class BackwardStyle(enum.Enum):
    """How the program starts its backward passes."""

    UNKNOWN = enum.auto()
    ENGINE = enum.auto()
    DIRECT = enum.auto()  # at least once, and with something to divide by


class DirectBackward:
    """Owns the dividing hooks, and the gradients that came before the divisor was known or with no loss scale."""

    def __init__(self, window: Window) -> None:
        self._window = window
        self._hooks: list[Any] = []
        self._divisor = 1.0
        self._style = BackwardStyle.UNKNOWN
        # Arrivals before backward has reached an output. Without the hooks, their gradients are not known.
        self._early: list[tuple[ShardLayout, torch.Tensor | None]] = []
        self._unscaled: dict[ShardLayout, None] = {}

    def expect(self, steps: int) -> None:
        """A forward pass begins."""
        if steps != 1 and self._style is not BackwardStyle.ENGINE and not inside_func_transform():
            self._watch()
        self._forget_early()

    def leave_to_engine(self) -> None:
        """Programs that use only `engine.backward` do not pay for the hooks."""
        self._divisor = 1
        if self._style is not BackwardStyle.DIRECT:
            self.stop_watching()

    def stop_watching(self) -> None:
        self._style = BackwardStyle.ENGINE
        while self._hooks:
            self._hooks.pop().remove()

    @torch.no_grad()
    def begin(self, divisor: float) -> None:
        self._divisor, early, self._early = divisor, self._early, []
        for layout, _ in early:
            self._unscaled.pop(layout, None)
        if divisor == 1:
            return
        self._style = BackwardStyle.DIRECT
        self._watch()
        for layout, grad in early:
            if grad is None:
                self._window.fail(
                    f"This backward pass reached {layout.name} before the engine's outputs, and the engine, which has "
                    "seen only engine.backward so far, cannot scale that gradient now. Call engine.grads.discard(), "
                    "and start every backward pass the same way."
                )
            elif layout.param.grad is not None:
                layout.param.grad.sub_(grad).add_(grad / divisor)

    def divide(self, index: int, grad: torch.Tensor | None) -> torch.Tensor | None:
        if grad is None or not self._window.phases.owns_grad() or may_be_in_function_forward():
            return None
        if self._window.phases.has_pass():
            return None if self._divisor == 1 else grad / self._divisor
        self._note_early(self._window.layouts[index], grad)
        return None

    def note_stray_gradient(self, layout: ShardLayout, is_scaled: bool) -> None:
        if layout.index >= len(self._hooks):
            self._note_early(layout, None)
        if not is_scaled:
            self._unscaled[layout] = None

    def check_scaled(self, call: str) -> None:
        """Checked late, because a program may well clear such gradients unused."""
        for layout in self._unscaled:
            if layout.param.grad is not None:
                raise WindowError(
                    f"{call} cannot go on: a backward pass outside the engine gave {layout.name} a gradient with no "
                    f"loss scale. Call engine.grads.discard(), and {MUST_SCALE}."
                )
        self._unscaled.clear()

    def forget(self) -> None:
        self._early.clear()
        self._unscaled.clear()

    def _watch(self) -> None:
        for layout in self._window.layouts[len(self._hooks) :]:
            hook = functools.partial(_on_gradient, weakref.ref(self), layout.index)
            vars(hook)["is_the_engines"] = True  # so `per_sample` knows that it changes no sample's share
            with hookable(layout.param):
                self._hooks.append(layout.param.register_hook(hook))

    def _note_early(self, layout: ShardLayout, grad: torch.Tensor | None) -> None:
        if not self._early:
            after_this_backward(self._forget_early)
        self._early.append((layout, grad))

    def _forget_early(self) -> None:
        if current_node() is None:  # or this is only a reentrant checkpoint's part of backward
            self._early.clear()


def _on_gradient(owner: "weakref.ref[DirectBackward]", index: int, grad: torch.Tensor | None) -> torch.Tensor | None:
    return None if (direct := owner()) is None else direct.divide(index, grad)
