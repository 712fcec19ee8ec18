"""The loss scale of fp16 `torch_autocast`.

DeepSpeed leaves it to a `GradScaler` around the inner optimizer, so it measures and clips gradients that are still
scaled. Here the update knows the scale, as it does with fp16 weights. The `GradScaler` only keeps the scale and its
settings.
"""

from typing import Any

from ...training.adapter import LOWEST_AUTOCAST_SCALE

KEY = "autocast_scale"  # in the optimizer's part of a checkpoint


class AutocastScale:
    """Owns the count of updates since the last overflow."""

    def __init__(self, scaler: Any) -> None:
        self._scaler, self._good_steps = scaler, 0

    @property
    def value(self) -> float:
        return float(self._scaler.get_scale())

    def update(self, has_overflow: bool) -> None:
        scaler, scale, good_steps = self._scaler, self.value, 0 if has_overflow else self._good_steps + 1
        if has_overflow:
            scale = max(scale * scaler.get_backoff_factor(), LOWEST_AUTOCAST_SCALE)
        elif good_steps % scaler.get_growth_interval() == 0:
            scale *= scaler.get_growth_factor()
        self.load_state_dict({KEY: (scale, good_steps)})

    def state_dict(self) -> dict[str, Any]:
        return {KEY: (self.value, self._good_steps)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if KEY in state_dict:
            scale, self._good_steps = state_dict[KEY]
            self._scaler.load_state_dict(self._scaler.state_dict() | {"scale": scale})
