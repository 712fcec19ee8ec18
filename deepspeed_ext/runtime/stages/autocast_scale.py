"""The loss scale of fp16 `torch_autocast` on stages 1 to 3.

DeepSpeed leaves it to a `GradScaler` around the inner optimizer, so it measures and clips gradients that are still
scaled. Here the step knows the scale, as it does with fp16 weights. The `GradScaler` keeps the scale and its
settings. It never scales a tensor, so reading it waits for no device.
"""

from typing import Any

from ...patching import Patches, replaced
from ...training.adapter import LOWEST_AUTOCAST_SCALE
from .base import OptimizerMixin


class AutocastScale(OptimizerMixin):
    """Owns the count of updates since the last overflow."""

    _good_steps = 0

    def adopt(self, patches: Patches) -> None:
        super().adopt(patches)
        if (scaler := self.torch_autocast_gradscaler) is None:
            return
        if self._stage.adapter.engine.fp16_enabled():  # which brings a scale of its own
            patches.set(self, "torch_autocast_gradscaler", None)
        else:
            patches.set(self, "custom_loss_scaler", True)
            patches.set(self, "external_loss_scale", scaler.get_scale())

    def _optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        with replaced(self, torch_autocast_gradscaler=None):
            super()._optimizer_step(*args, **kwargs)

    def _update_scale(self, has_overflow: bool = False) -> None:
        if (scaler := self.torch_autocast_gradscaler) is None:
            return super()._update_scale(has_overflow)
        scale, self._good_steps = scaler.get_scale(), 0 if has_overflow else self._good_steps + 1
        if has_overflow:
            scale = max(scale * scaler.get_backoff_factor(), LOWEST_AUTOCAST_SCALE)
        elif self._good_steps % scaler.get_growth_interval() == 0:
            scale *= scaler.get_growth_factor()
        scaler.load_state_dict(scaler.state_dict() | {"scale": scale})
        self.external_loss_scale = scale
