"""Trainer callbacks: for step hooks, and for the monitor."""

import copy
from collections.abc import Callable
from typing import Any

from transformers import TrainerCallback

from ..gradients.hooks import check_callable
from ..monitor.records import TAG_PREFIX, Record
from ..runtime.engine import get_engine


class StepHookCallback(TrainerCallback):
    """Calls `fn(engine)` once per update, before clipping. Trainer's `on_pre_optimizer_step` comes after that."""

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


class MonitorRelay(TrainerCallback):
    """Passes records on without the program's own callbacks noticing.

    A record exists on one rank, in the middle of a step. So only transformers' own code for dashboards is called, and
    `log_history` always ends in what Trainer has logged.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._waiting: list[dict[str, float]] = []  # for Trainer's first entry

    def report(self, record: Record) -> None:
        trainer, state = self._trainer, copy.copy(self._trainer.state)
        state.global_step += 1  # Trainer counts this update only afterwards
        if norms := record.figures(norms_only=True):
            self._waiting.append({**norms, "step": state.global_step})
        self.on_log(trainer.args, state, trainer.control)
        for callback in trainer.callback_handler.callbacks:
            if dashboard := _dashboard_class(callback):
                dashboard.on_log(
                    callback, trainer.args, state, trainer.control, logs=record.figures(), model=trainer.model
                )

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.log_history and self._waiting:
            state.log_history += self._waiting
            state.log_history.sort(key=_is_trainers)
            self._waiting.clear()


def _dashboard_class(callback: Any) -> Any:
    """Passes over a subclass that the program has made of it."""
    return next((cls for cls in type(callback).__mro__ if cls.__module__.startswith("transformers.integrations")), None)


def _is_trainers(entry: dict[str, Any]) -> bool:
    return "epoch" in entry or not str(next(iter(entry), "")).startswith(TAG_PREFIX)
