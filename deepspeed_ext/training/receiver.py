"""Backward and step in training, whoever starts the backward pass."""

import functools
from typing import Any

import torch
from deepspeed.runtime.utils import maybe_loss_for_backward

from .._torch import after_this_backward, inside_func_transform
from ..errors import WindowError
from ..gradients import phase
from ..gradients.param_index import ParamIndex
from ..gradients.phase import Phase
from ..gradients.window import Window
from ..per_sample.capture import unwatched
from ..reduction.layout import ShardLayout
from .accumulation import Accumulation
from .adapter import EngineAdapter
from .direct_backward import MUST_SCALE, DirectBackward
from .model_changes import ModelChanges
from .stage import Stage


class TrainingReceiver:
    """Opens and ends the window's backward passes, and sees that each is scaled once. It has no state of its own."""

    def __init__(
        self,
        adapter: EngineAdapter,
        stage: Stage,
        window: Window,
        param_index: ParamIndex,
        accumulation: Accumulation,
        direct: DirectBackward,
        changes: ModelChanges,
    ) -> None:
        self._adapter, self._stage, self.window = adapter, stage, window
        self._param_index, self._accumulation, self._direct = param_index, accumulation, direct
        self._changes = changes
        window.on_stray_gradient = self._on_stray_gradient

    def see_outputs(self, outputs: Any) -> None:
        """DeepSpeed's hooks on them are enough."""

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        loss = self._adapter.scale(loss)
        return loss * self._stage.loss_scale() if self._adapter.never_scales_the_loss() else loss

    def backward(self, loss: torch.Tensor, retain_graph: bool, scale_wrt_gas: bool) -> torch.Tensor:
        adapter = self._adapter
        if isinstance(loss, torch.Tensor) and loss.is_leaf and loss.requires_grad:  # as a zero in place of a NaN is
            loss = loss.clone()  # DeepSpeed insists on a graph
        if adapter.basic_optimizer is not None and maybe_loss_for_backward(loss):  # otherwise DeepSpeed refuses
            if not adapter.is_driving_backward():
                with unwatched():
                    self._begin_backward(loss)
            if adapter.never_scales_the_loss():
                loss = loss.clone()  # the gradient is scaled, so the loss that is logged and returned is not
                loss.register_hook(functools.partial(torch.mul, self._stage.loss_scale()))
        return adapter.backward(loss, retain_graph, scale_wrt_gas)

    def reach_output(self) -> None:
        window = self.window
        if self._adapter.backward_depth() or window.phases.has_pass() or inside_func_transform():
            return
        if window.will_get_gradients():
            self._adopt_backward()
            self._begin_backward(None)
            after_this_backward(functools.partial(self._adapter.backward_epilogue, window))

    def zero_grad(self, set_to_none: bool) -> None:
        self._accumulation.zero_grad(set_to_none)

    def step(self, lr_kwargs: dict[str, Any] | None) -> None:
        self._accumulation.step(lr_kwargs)

    def _begin_backward(self, loss: torch.Tensor | None) -> None:
        self.window.phases.require("backward()", phase.BACKWARD)
        self._direct.check_scaled("backward()")
        self._changes.before_backward()
        self._accumulation.begin_backward(loss)
        self._direct.begin(is_the_engines=loss is not None)
        self._adapter.backward_prologue()

    def _adopt_backward(self) -> None:
        """A backward pass that `engine.backward` did not begin has reached the engine's outputs."""
        adapter, scale = self._adapter, self._stage.loss_scale()
        if any(other.window and Phase.PROBING in other.window.phases for other in adapter.others()):
            raise WindowError(
                "A backward pass in one engine's probe would add to the training gradients of another engine. Enter "
                "a probe of that one too: `with first.probe(select), second.probe():`."
            )
        if scale != 1 and not adapter.loss_is_scaled and adapter.driving_engine() is None:
            raise WindowError(f"The loss must be scaled: {MUST_SCALE}.")
        adapter.loss_is_scaled = False

    def _on_stray_gradient(self, layout: ShardLayout) -> None:
        if self.window.phases.owns_grad():
            self._direct.note_stray_gradient(layout)
            self._accumulation.note_addition()
            self.window.note_stray_gradient(layout)
