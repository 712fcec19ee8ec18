"""What stages 1 to 3 share: the optimizer has this rank's partition of the gradients."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch

from ...ops.reference import SQUARES
from ...patching import Patches
from .autocast_scale import AutocastScale
from .base import ExtendedOptimizer, WrappedStage


class PartitionedStage(WrappedStage):
    def loss_scale(self) -> float:
        return float(self.optimizer.loss_scale)


class PartitionedOptimizer(ExtendedOptimizer):
    def adopt(self, patches: Patches) -> None:
        super().adopt(patches)
        if self._stage.adapter.engine.fp16_enabled():  # which brings a scale of its own
            patches.set(self, "torch_autocast_gradscaler", None)
        elif scaler := self.torch_autocast_gradscaler:
            patches.set(self, "_autocast_scale", AutocastScale(self))
            patches.set(self, "custom_loss_scaler", True)
            patches.set(self, "external_loss_scale", scaler.get_scale())

    def step(self, closure: Any = None) -> Any:
        result = super().step(closure)
        if isinstance(norm := self._global_grad_norm, torch.Tensor) and norm.is_cpu:  # type: ignore[has-type]
            self._global_grad_norm = torch.full((), norm.item(), device=self.device)  # where DeepSpeed leaves it
        return result

    def has_overflow(self, partition_gradients: bool = True) -> bool:
        return not self._links.updater.norm().is_finite

    def offload_states(self, *args: Any, **kwargs: Any) -> None:
        with self._stock_view(), self._moving_stores():
            super().offload_states(*args, **kwargs)

    def reload_states(self, *args: Any, **kwargs: Any) -> None:
        with self._stock_view(), self._moving_stores():
            super().reload_states(*args, **kwargs)

    @contextlib.contextmanager
    def _moving_stores(self) -> Iterator[None]:
        """Drops our views for a while. They would stay behind on the old device, and keep the memory there."""
        if self.layout and self._stage.adapter.zero_stage < 3:  # DeepSpeed moves the state that it sees
            states = self.layout.whole.tree.states(self.layout.whole.own.values()).values()
            self.optimizer.state.update({object(): s for own in states for s in own.values() if isinstance(s, dict)})
        self._links.window.reducer.reduced.hand_out()
        self._stage.stores.clear()
        try:
            yield
        finally:
            if not self._stage.is_offloaded() and not self._links.window.reducer.reduced.is_empty():
                self._stage.allocate()
                self._stage.publish()

    def _measured_norm(self) -> torch.Tensor | None:
        """None where parts of the model lie on other ranks: DeepSpeed knows which of them to count."""
        result = self._links.updater.norm()
        if not result.is_finite or not self._links.updater.is_model_parallel:
            # On the host, where DeepSpeed can look at it without waiting for the device.
            return torch.tensor(result.norm if result.is_finite else math.inf, dtype=torch.float32, device="cpu")
        norms = result.table[:, SQUARES].sqrt().cpu()
        self.norm_for_param_grads = {
            self.get_param_id(layout.param): norm for layout, norm in zip(result.layouts, norms, strict=True)
        }
        return None

    def _needs_no_scaling(self) -> bool:
        """Spares a pass that would multiply by one."""
        is_near_the_limit = (
            self._links.updater.is_model_parallel or self._links.updater.norm().norm + 1e-6 > 0.999 * self.clip_grad
        )
        return self.loss_scale == 1 and not (self.clip_grad > 0 and is_near_the_limit)
