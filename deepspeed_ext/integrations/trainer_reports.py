"""Reports to the trainer that builds the engine, Hugging Face's or Lightning's: above all the monitor's figures."""

import contextlib
import functools
import inspect
import sys
from typing import Any

from ..monitor.records import Record

LIGHTNING_PACKAGES = ("lightning.pytorch", "pytorch_lightning")


def connect(engine: Any) -> None:
    if engine.basic_optimizer is None:  # a reference model, or one that is only evaluated
        return
    recorder = engine._training and engine._training.recorder
    if (trainer := _lightning_trainer(engine.module)) is not None:
        if engine._training is not None:
            _divide_loss_once(trainer.precision_plugin, engine)
            _call_hooks_once_per_update(trainer.precision_plugin, engine)
        if recorder:
            recorder.listeners += [functools.partial(_log_to_lightning, trainer, logger) for logger in trainer.loggers]
    elif recorder and (trainer := _calling_trainer()) is not None:
        from .transformers import MonitorRelay

        trainer.remove_callback(MonitorRelay)  # that of an earlier `train()`
        trainer.add_callback(relay := MonitorRelay(trainer))
        recorder.listeners.append(relay.report)


def _calling_trainer() -> Any:
    """Trainer hands DeepSpeed nothing that leads back to it, and the script is not to need a change."""
    trainer_class = getattr(sys.modules.get("transformers.trainer"), "Trainer", None)
    frame = inspect.currentframe()
    while trainer_class is not None and frame is not None:
        # Reading a frame's locals copies them, and the copy would keep alive what the program then deletes.
        if "self" in frame.f_code.co_varnames[:1] and isinstance(owner := frame.f_locals.get("self"), trainer_class):
            return owner
        frame = frame.f_back
    return None


def _lightning_trainer(model: Any) -> Any:
    """The one that is fitting the model now."""
    for package in filter(None, map(sys.modules.get, LIGHTNING_PACKAGES)):
        if isinstance(model, package.LightningModule):
            with contextlib.suppress(RuntimeError):  # it has none
                return model.trainer if isinstance(model.trainer, package.Trainer) and model.trainer.training else None
    return None


def _call_hooks_once_per_update(precision: Any, engine: Any) -> None:
    """Under DeepSpeed alone, Lightning calls `on_before_optimizer_step` and its clipping hook at every micro-batch."""
    if not hasattr(type(precision), "_after_closure"):
        return
    adapter, stock = engine._adapter, functools.partial(type(precision)._after_closure, precision)

    def after_closure(*args: Any) -> None:
        if not adapter.is_alive() or adapter.is_boundary():
            stock(*args)

    engine._patches.set(precision, "_after_closure", after_closure)


def _divide_loss_once(precision: Any, engine: Any) -> None:
    """Lightning divides the loss by `accumulate_grad_batches`, and DeepSpeed does so again."""
    stock = functools.partial(type(precision).backward, precision)

    def backward(loss: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        stock(loss * model.trainer.accumulate_grad_batches, model, *args, **kwargs)

    engine._patches.set(precision, "backward", backward)


def _log_to_lightning(trainer: Any, logger: Any, record: Record) -> None:
    """Not through `self.log`, which all ranks must call, and at the step that this batch's own metrics will get."""
    counts_updates = trainer.lightning_module.automatic_optimization
    step = trainer.global_step if counts_updates else trainer.fit_loop.total_batch_idx
    logger.log_metrics(record.figures(), step=step)
