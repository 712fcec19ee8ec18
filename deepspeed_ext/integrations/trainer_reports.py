"""Sends the monitor's figures to the dashboards and the log history of the Trainer that builds the engine."""

import inspect
import sys
from typing import Any


def connect(engine: Any) -> None:
    recorder = engine._training and engine._training.recorder
    if recorder and (trainer := _calling_trainer()) is not None:
        from .transformers import MonitorRelay

        trainer.remove_callback(MonitorRelay)  # that of an earlier `train()`
        trainer.add_callback(relay := MonitorRelay(trainer))
        recorder.listeners.append(relay.report)


def _calling_trainer() -> Any:
    """Trainer hands DeepSpeed nothing that leads back to it, and the script is not to need a change."""
    trainer_class = getattr(sys.modules.get("transformers.trainer"), "Trainer", None)
    frame = inspect.currentframe()
    while trainer_class is not None and frame is not None:
        if isinstance(owner := frame.f_locals.get("self"), trainer_class):
            return owner
        frame = frame.f_back
    return None
