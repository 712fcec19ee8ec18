"""Backward passes that this engine's `backward` did not start, so that it has not scaled their loss.

In `loss.backward()` DeepSpeed divides by the accumulation steps at the engine's outputs. That misses a term of the loss
that reaches the weights another way, such as a regulariser or a gradient penalty, and counts twice for one that passes
twice. So we divide at the weights.
"""

import functools
import weakref
from typing import Any

import torch

from .._torch import (
    after_this_backward,
    backward_reaches,
    current_node,
    inside_func_transform,
    outside_function_forward,
)
from ..errors import WindowError
from ..gradients.window import Window, hookable
from ..reduction.layout import ShardLayout
from .adapter import EngineAdapter, backward_is_divided

MUST_SCALE = "use engine.backward(loss) or engine.scale(loss).backward()"


class DirectBackward:
    """Owns the dividing hooks, and the gradients that came with no loss scale."""

    def __init__(self, adapter: EngineAdapter, window: Window) -> None:
        self._adapter, self._window = adapter, window
        self._hooks: list[Any] = []
        self._divisor = 1.0  # of the window's pass
        self._is_left_undivided = adapter.is_pipeline()
        self._unscaled: dict[ShardLayout, None] = {}
        self.expect()

    def leave_undivided(self) -> None:
        """For a framework under which, as in one process, only its own `backward` divides by the accumulation steps."""
        self._is_left_undivided = True
        self.stop_watching()

    def expect(self) -> None:
        """Hooks the weights, if the next backward pass could have anything to divide by."""
        adapter, unhooked = self._adapter, self._window.layouts[len(self._hooks) :]
        if not unhooked or adapter.basic_optimizer is None or inside_func_transform():
            return
        if self._steps() == 1 and all(other.loss_scale() == adapter.loss_scale() for other in adapter.others()):
            return
        for layout in unhooked:
            hook = functools.partial(_on_gradient, weakref.ref(self), layout.index)
            vars(hook)["is_the_engines"] = True  # so `per_sample` knows that it changes no sample's share
            with hookable(layout.param):
                self._hooks.append(layout.param.register_hook(hook))

    def stop_watching(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def begin(self, is_the_engines: bool) -> None:
        """The window begins a pass."""
        self._divisor = 1 if is_the_engines else self._current_divisor()
        if self._divisor != 1:
            self.expect()

    def divide(self, index: int, grad: torch.Tensor | None) -> torch.Tensor | None:
        phases = self._window.phases
        if self._divisor == 1 and phases.has_pass():
            return None
        if grad is None or not phases.owns_grad() or not outside_function_forward():
            return None
        if phases.has_pass():
            return grad / self._divisor
        return grad / self._current_divisor() if self._receives(self._window.layouts[index].param) else None

    def note_stray_gradient(self, layout: ShardLayout) -> None:
        adapter = self._adapter
        if adapter.loss_is_scaled:
            after_this_backward(self._use_up_scale)
        elif adapter.loss_scale() != 1 and adapter.driving_engine() is None:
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
        self._unscaled.clear()

    def _steps(self) -> int:
        return 1 if self._is_left_undivided else self._adapter.accumulation_steps()

    def _current_divisor(self) -> float:
        """Inside autograd. An engine that drives the pass has divided by its steps, and applied its own loss scale."""
        if (driving := self._adapter.driving_engine()) is not None:
            return driving.loss_scale() / self._adapter.loss_scale()
        return 1 if backward_is_divided() else self._steps()

    def _receives(self, param: torch.Tensor) -> bool:
        """Outside the window's passes: will this gradient go into `.grad`, and be this engine's there?"""
        if not self._adapter.is_alive() or not backward_reaches(param):
            return False
        others = (other.window for other in self._adapter.others() if other.basic_optimizer is not None)
        return not any(
            other.comm.engine_number > self._window.comm.engine_number
            or other.phases.has_pass()
            or not other.phases.owns_grad()
            for other in others
            if other is not None and id(param) in other.layout_of
        )

    def _use_up_scale(self) -> None:
        if current_node() is None:  # or this is only a reentrant checkpoint's part of backward
            self._adapter.loss_is_scaled = False


def _on_gradient(owner: "weakref.ref[DirectBackward]", index: int, grad: torch.Tensor | None) -> torch.Tensor | None:
    return None if (direct := owner()) is None else direct.divide(index, grad)
