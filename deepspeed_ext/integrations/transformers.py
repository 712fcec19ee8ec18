"""A Trainer callback for step hooks."""

from collections.abc import Callable
from typing import Any

from transformers import TrainerCallback

from ..entry import get_engine
from ..gradients.hooks import check_callable


class StepHookCallback(TrainerCallback):
    """Calls `fn(engine)` once per update, before clipping.

    Under DeepSpeed, Trainer's own `on_pre_optimizer_step` comes after the update, when the gradients are gone.
    """

    def __init__(self, fn: Callable[[Any], object]) -> None:
        check_callable(fn)
        self._fn = fn
        self._handle: Any = None

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **kwargs: Any) -> None:
        self.on_train_end(args, state, control)  # an earlier run may have raised
        self._handle = get_engine(model).register_step_hook(self._fn)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._handle is not None:
            self._handle.remove()
            self._handle = None
