"""Keeps the optimizer and the scheduler that a program has given Trainer, which drops them under DeepSpeed."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import accelerate
import torch

from ..patching import Patches, replaced

_DECIDE_OTHERWISE = {"optimizer", "tensor_parallel"}  # keys of the config; the second replaces the parameters


def keep_given_optimizers(patches: Patches) -> None:
    """Once Trainer is imported, which takes seconds."""
    module: Any = sys.modules.get("transformers.trainer")
    if (stock := getattr(module, "deepspeed_init", None)) is not None and not isinstance(stock, functools.partial):
        patches.set(module, "deepspeed_init", functools.partial(_deepspeed_init, stock))


def _deepspeed_init(stock: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    given, scheduler = trainer.optimizer, trainer.lr_scheduler
    is_prepared = isinstance(given, accelerate.optimizer.AcceleratedOptimizer)
    config = trainer.accelerator.state.deepspeed_plugin.deepspeed_config
    if not isinstance(given, torch.optim.Optimizer) or is_prepared or not _DECIDE_OTHERWISE.isdisjoint(config):
        return stock(trainer, *args, **kwargs)
    with replaced(trainer, create_optimizer=lambda: given):
        optimizer, from_config = stock(trainer, *args, **kwargs)
    return optimizer, scheduler if optimizer is given and from_config is None else from_config
