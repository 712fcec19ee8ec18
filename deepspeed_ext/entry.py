"""`initialize`, and the ways for frameworks to reach it."""

import functools
import importlib.util
import inspect
from typing import Any

import deepspeed

from .compat.names import announce_untested_release, check_deepspeed
from .config.reader import read_config
from .integrations import generation, peft, safetensors, trainer_reports, under_run
from .patching import Patches, copy_of, with_globals
from .runtime.buffers import broadcast_buffers
from .runtime.engine import Engine, HybridEngine
from .runtime.launch import linger_at_exit, prepare_environment
from .runtime.pipeline import PIPELINE_ENGINES
from .runtime.wrapped_initialize import around_wrapper, stock_initialize
from .runtime.zero_init import Init

_stock_initialize = copy_of(stock_initialize())  # which `around_wrapper` leaves as it is
_patches = Patches()


@functools.wraps(_stock_initialize, assigned=())
def initialize(*args: Any, **kwargs: Any) -> tuple[Engine, Any, Any, Any]:
    """`deepspeed.initialize`, with the same arguments and results, building our engine."""
    check_deepspeed()
    call = inspect.signature(_stock_initialize).bind(*args, **kwargs)
    call.apply_defaults()
    given = call.arguments
    _read_config_argument(given)
    prepare_environment(given["distributed_port"])
    linger_at_exit()
    announce_untested_release()
    engines = {"DeepSpeedEngine": Engine, "DeepSpeedHybridEngine": HybridEngine, **PIPELINE_ENGINES}
    build = with_globals(_stock_initialize, **engines)
    engine, *others = build(**given)
    deepspeed.dist = deepspeed.comm  # which that call has set in its copy of the module's names only
    broadcast_buffers(engine)
    if engine.zero_optimization_partition_weights():
        peft.guard_merges(engine.module, engine._patches)
        generation.gather_once()
    else:
        safetensors.accept_flat_weights(engine.module)
    trainer_reports.connect(engine)
    under_run.follow_orders(engine)
    return (engine, *others)


def _read_config_argument(given: dict[str, Any]) -> None:
    in_args = [getattr(given["args"], name, None) for name in ("deepspeed_config", "deepscale_config")]
    passed = given["config"] if given["config"] is not None else given["config_params"]
    sources = [source for source in (passed, *in_args) if source is not None]
    if len(sources) != 1:
        return  # DeepSpeed says what is wrong
    given["config"] = read_config(sources[0], given["optimizer"] is not None, given["lr_scheduler"] is not None)
    if passed is None:
        given["args"] = _WithoutConfig(given["args"])


class _WithoutConfig:
    """The program's `args`, but for the config, which is passed on already read."""

    deepspeed_config = deepscale_config = None

    def __init__(self, args: Any) -> None:
        vars(self)["_args"] = args

    def __getattr__(self, name: str) -> Any:
        return getattr(self._args, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._args, name, value)


def patch() -> None:
    """Make `deepspeed.initialize` ours, for frameworks that call it themselves. One that has wrapped it keeps that."""
    current = deepspeed.initialize
    if deepspeed.zero.Init is Init.__base__:
        _patches.set(deepspeed.zero, "Init", Init)
        _patches.on_undo(Init.patches.undo)
    if current is stock_initialize():
        _patches.set(deepspeed, "initialize", initialize)
    elif current is not initialize:
        _patches.set(deepspeed, "initialize", around_wrapper(current, initialize))
    if importlib.util.find_spec("accelerate"):
        from .integrations.accelerate import patch_accelerate

        patch_accelerate(_patches)


def unpatch() -> None:
    """Undo `patch`. Engines that exist stay as they are, but accelerate drives them as it does DeepSpeed's."""
    _patches.undo()
