"""A drop-in `deepspeed.initialize` whose gradients are visible, right and fast on every ZeRO stage."""

import importlib
from typing import TYPE_CHECKING, Any

from .errors import DeepSpeedExtError

if TYPE_CHECKING:
    from . import ops
    from .entry import initialize, patch, unpatch
    from .runtime.engine import get_engine
    from .zero3.params import full_param, full_shape

__version__ = "0.4.0"
__all__ = ["DeepSpeedExtError", "full_param", "full_shape", "get_engine", "initialize", "ops", "patch", "unpatch"]

# Loaded on first use: `deepspeed-ext report` needs neither torch nor DeepSpeed, and `doctor` must outlive a broken one.
_HOME_OF = {
    "get_engine": ".runtime.engine",
    **dict.fromkeys(["initialize", "patch", "unpatch"], ".entry"),
    **dict.fromkeys(["full_param", "full_shape"], ".zero3.params"),
}


def __getattr__(name: str) -> Any:
    if name == "ops":
        return importlib.import_module(".ops", __name__)
    if name in _HOME_OF:
        return getattr(importlib.import_module(_HOME_OF[name], __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
