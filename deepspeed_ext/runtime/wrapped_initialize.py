"""Frameworks that have put a wrapper of their own in the place of `deepspeed.initialize`.

Such a wrapper holds DeepSpeed's function wherever it likes, so no name can be rebound to reach it.
"""

import collections
import functools
import gc
import types
import weakref
from collections.abc import Callable
from typing import Any

import deepspeed

from ..errors import UnsupportedError
from ..log import warn
from ..patching import redirected
from ..training.adapter import live_engines

_ours: "weakref.WeakSet[Callable[..., Any]]" = weakref.WeakSet()


@functools.cache
def stock_initialize() -> types.FunctionType:
    """DeepSpeed's own function. A wrapper need not say what it wraps, so this looks through all that it refers to."""
    waiting, seen = collections.deque([deepspeed.initialize]), set()
    while waiting:
        if id(item := waiting.popleft()) in seen:
            continue
        seen.add(id(item))
        is_deepspeeds = type(item) is types.FunctionType and item.__globals__ is vars(deepspeed)
        if is_deepspeeds and item.__code__.co_name == "initialize":
            return item
        waiting += gc.get_referents(item)
    raise UnsupportedError(
        f"deepspeed.initialize has been replaced by {deepspeed.initialize!r}, and DeepSpeed's own function is gone. "
        "Call deepspeed_ext.patch() before that happens."
    )


def around_wrapper(wrapper: Callable[..., Any], initialize: Callable[..., Any]) -> Callable[..., Any]:
    """Calls `wrapper`, and gives it `initialize` where it calls DeepSpeed's."""
    if wrapper in _ours:
        return wrapper

    @functools.wraps(wrapper)
    def call(*args: Any, **kwargs: Any) -> Any:
        before = live_engines()
        with redirected(stock_initialize(), initialize):
            result = wrapper(*args, **kwargs)
        if all(adapter in before for adapter in live_engines()):
            warn(f"{wrapper!r}, which wraps deepspeed.initialize, has not called it, so the engine is not ours.")
        return result

    _ours.add(call)
    return call
