"""A new engine says that it is on. Under `deepspeed-ext run` it also takes the command line's step hooks."""

import contextlib
import pkgutil
import sys
from pathlib import Path
from typing import Any

from ..config.orders import Orders
from ..errors import ConfigError
from ..runtime.accounts import announce_start


def follow_orders(engine: Any) -> None:
    announce_start(engine, orders.overrides if (orders := Orders.given()) else {})
    if orders is None:
        return
    with contextlib.suppress(OSError):  # its folder is on the machine where `run` is
        Path(orders.receipt).touch()
    if engine.basic_optimizer is None:  # a reference model
        return
    for name in orders.step_hooks:
        if orders.folder not in sys.path:
            sys.path.append(orders.folder)
        try:
            hook = pkgutil.resolve_name(name)
        except (ImportError, AttributeError, ValueError) as error:
            raise ConfigError(f"Cannot load --step-hook {name}: {error}") from error
        engine.register_step_hook(hook)
