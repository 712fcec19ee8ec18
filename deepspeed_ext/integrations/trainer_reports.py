"""Sends the monitor's figures to the reporting callbacks of the Trainer that builds the engine."""

import inspect
import sys
from typing import Any

from ..monitor.recorder import Record


def connect(engine: Any) -> None:
    recorder = engine._training and engine._training.recorder
    if recorder and (trainer := _calling_trainer()) is not None:
        recorder.listeners.append(lambda record: _report(trainer, record))


def _calling_trainer() -> Any:
    """Trainer hands DeepSpeed nothing that leads back to it, and the script is not to need a change."""
    trainer_class = getattr(sys.modules.get("transformers.trainer"), "Trainer", None)
    frame = inspect.currentframe()
    while trainer_class is not None and frame is not None:
        if isinstance(owner := frame.f_locals.get("self"), trainer_class):
            return owner
        frame = frame.f_back
    return None


def _report(trainer: Any, record: Record) -> None:
    from transformers import PrinterCallback, ProgressCallback

    state, figures = trainer.state, record.figures()
    state.log_history.append({**record.figures(norms_only=True), "step": state.global_step + 1})
    # Not by `trainer.log`, which would print thousands of figures, and use up the flag for the next loss line.
    state.global_step += 1  # Trainer counts this update only afterwards
    try:
        for callback in trainer.callback_handler.callbacks:
            if (
                not isinstance(callback, PrinterCallback | ProgressCallback)
                and "Notebook" not in type(callback).__name__
            ):
                callback.on_log(trainer.args, state, trainer.control, logs=dict(figures), model=trainer.model)
    finally:
        state.global_step -= 1
