"""Makes the textbook loop under accelerate and Trainer mean what it says, for our engines.

In accelerate's own DeepSpeed path, `backward` also runs the update, and the optimizer's calls and clipping do nothing.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import accelerate
import torch
from accelerate import Accelerator
from accelerate.utils.deepspeed import DeepSpeedOptimizerWrapper

from ..._torch import require_names
from ...patching import Patches
from ..trainer_optimizers import keep_given_optimizers
from .loop import Loop, loop_of
from .prepare import prepare, whole_state_dict

# What we replace, call or read. The tests run accelerate 1.11 and later.
_OF_PACKAGE = """
    Accelerator.backward Accelerator.accumulate Accelerator.clip_grad_norm_ Accelerator.clip_grad_value_
    Accelerator.get_state_dict Accelerator.sync_gradients Accelerator.deepspeed_plugin DeepSpeedPlugin.is_auto
    Accelerator.split_batches DeepSpeedPlugin.is_train_batch_min
    utils.deepspeed.map_pytorch_optim_to_deepspeed""".split()
_OF_ACCELERATOR = "deepspeed_engine_wrapped _models _optimizers _custom_objects".split()
_routed: list[str] = []  # empty unless `patch()` is in force


def patch_accelerate(patches: Patches) -> None:
    if _routed:
        return

    def route(owner: type, name: str, ours: Callable[..., Any], find: Callable[[Any], Any] = loop_of) -> None:
        """`ours` gets what `find` has found, the stock method and the call. With nothing found, that method runs."""
        if (stock := getattr(owner, name, None)) is None:
            return  # `_check` says so, to programs that use accelerate

        @functools.wraps(stock)
        def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            if _routed and (found := find(self)) is not None:  # a scheduler holds on to the `step` that it has seen
                return ours(found, functools.partial(stock, self), *args, **kwargs)
            return stock(self, *args, **kwargs)

        patches.set(owner, name, method)
        _routed.append(name)

    def start(accelerator: Any, stock: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        keep_given_optimizers(patches)  # Trainer makes an accelerator of its own
        stock(*args, **kwargs)

    patches.on_undo(_routed.clear)
    route(Accelerator, "__init__", start, lambda accelerator: accelerator)
    route(Accelerator, "prepare", prepare, _under_deepspeed)
    route(Accelerator, "accumulate", _accumulate)
    route(Accelerator, "get_state_dict", _get_state_dict)
    for name in ("backward", "clip_grad_norm_", "clip_grad_value_"):
        route(Accelerator, name, _instead(getattr(Loop, name)))
    route(DeepSpeedOptimizerWrapper, "step", _step, _if_in_a_loop)
    route(DeepSpeedOptimizerWrapper, "zero_grad", _zero_grad, _if_in_a_loop)


def _instead(method: Callable[..., Any]) -> Callable[..., Any]:
    return lambda loop, stock, /, *args, **kwargs: method(loop, *args, **kwargs)


def _under_deepspeed(accelerator: Any) -> Any:
    if accelerator.distributed_type != accelerate.DistributedType.DEEPSPEED:
        return None
    _check(accelerate, _OF_PACKAGE)
    _check(accelerator, _OF_ACCELERATOR)
    return accelerator


def _check(owner: Any, names: list[str]) -> None:
    remedy = 'Install a release that we have tested: pip install "accelerate>=1.11,<1.17".'
    require_names(owner, names, f"accelerate {accelerate.__version__}", remedy)


@contextlib.contextmanager
def _accumulate(loop: Loop, stock: Callable[..., Any], *models: Any) -> Iterator[None]:
    with stock(*models), loop.accumulating():
        yield


def _get_state_dict(loop: Loop, stock: Callable[..., Any], model: torch.nn.Module, unwrap: bool = True) -> Any:
    """accelerate takes every model for an engine, which one that shares its engine is not."""
    return stock(model, unwrap) if hasattr(model, "zero_optimization_stage") else whole_state_dict(model)


def _if_in_a_loop(optimizer: Any) -> Any:
    return optimizer if "loop" in vars(optimizer) else None


def _step(optimizer: Any, stock: Callable[..., Any], closure: Callable[[], Any] | None = None) -> Any:
    with torch.enable_grad():
        loss = None if closure is None else closure()
    optimizer.loop.step(optimizer.optimizer)
    return loss


def _zero_grad(optimizer: Any, stock: Callable[..., Any], set_to_none: bool | None = None) -> None:
    optimizer.optimizer.zero_grad(set_to_none is not False)
