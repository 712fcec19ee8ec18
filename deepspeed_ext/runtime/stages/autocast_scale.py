"""The loss scale of fp16 `torch_autocast` on stages 1 to 3.

DeepSpeed leaves it to a `GradScaler` around the inner optimizer, so it measures and clips gradients that are still
scaled. Here the step knows the scale, as it does with fp16 weights. The `GradScaler` keeps the scale and its
settings. It never scales a tensor, so reading it waits for no device.
"""

from typing import Any

from ...training.adapter import LOWEST_AUTOCAST_SCALE


class AutocastScale:
    """Owns the count of updates since the last overflow. A call updates the scale."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer, self._scaler, self._good_steps = optimizer, optimizer.torch_autocast_gradscaler, 0

    def __call__(self, has_overflow: bool) -> None:
        scaler = self._scaler
        scale, self._good_steps = scaler.get_scale(), 0 if has_overflow else self._good_steps + 1
        if has_overflow:
            scale = max(scale * scaler.get_backoff_factor(), LOWEST_AUTOCAST_SCALE)
        elif self._good_steps % scaler.get_growth_interval() == 0:
            scale *= scaler.get_growth_factor()
        scaler.load_state_dict(scaler.state_dict() | {"scale": scale})
        self._optimizer.external_loss_scale = scale
