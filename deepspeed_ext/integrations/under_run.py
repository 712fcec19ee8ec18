"""An engine's part under `deepspeed-ext run`: it says that it is on, and takes the command line's step hooks."""

import contextlib
import pkgutil
import sys
from pathlib import Path
from typing import Any

from ..config.orders import Orders
from ..errors import ConfigError
from ..log import announce


def follow_orders(engine: Any) -> None:
    if (orders := Orders.given()) is None:
        return
    with contextlib.suppress(OSError):  # its folder is on the machine where `run` is
        Path(orders.receipt).touch()
    if engine.basic_optimizer is None:  # a reference model
        return
    announce(f"the engine is on, at ZeRO stage {int(engine.zero_optimization_stage())}.")
    for name in orders.step_hooks:
        if orders.folder not in sys.path:
            sys.path.append(orders.folder)
        try:
            hook = pkgutil.resolve_name(name)
        except (ImportError, AttributeError, ValueError) as error:
            raise ConfigError(f"Cannot load --step-hook {name}: {error}") from error
        engine.register_step_hook(hook)
