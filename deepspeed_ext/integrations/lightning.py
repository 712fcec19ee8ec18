"""A Lightning callback for step hooks."""

import importlib
from collections.abc import Callable
from typing import Any

from ..errors import ArgumentError
from ..gradients.hooks import check_callable
from ..runtime.engine import Engine
from .trainer_reports import LIGHTNING_PACKAGES


def _callback_classes() -> list[type]:
    """Lightning comes under two names, and the Trainer of each knows only its own `Callback`."""
    classes, failure = [], None
    for package in LIGHTNING_PACKAGES:
        try:
            classes.append(importlib.import_module(package).Callback)
        except ImportError as error:
            failure = error
    if not classes:
        raise ImportError(f"{__name__} needs Lightning: pip install lightning") from failure
    return classes


class StepHookCallback(*_callback_classes()):  # type: ignore[misc]
    """Calls `fn(engine)` once per update, before clipping."""

    def __init__(self, fn: Callable[[Any], object]) -> None:
        check_callable(fn)
        self._fn = fn

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        """Each `fit` builds an engine of its own, so the hook never has to be removed."""
        if not isinstance(engine := trainer.strategy.model, Engine):
            raise ArgumentError(
                f"StepHookCallback needs a deepspeed_ext engine, but the Trainer runs a {type(engine).__name__}. "
                "Use DeepSpeedStrategy, and call deepspeed_ext.patch() before fit()."
            )
        engine.register_step_hook(self._fn)
