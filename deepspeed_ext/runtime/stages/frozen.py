"""Keeps frozen parameters and their state as they are, through the step of an optimizer that sees flat tensors."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ...optim.masters import Masters, Part
from ...patching import replaced
from ...zero3.disk import is_on_disk


@contextlib.contextmanager
def held_still(wrapper: Any, masters: Masters, params: list[torch.Tensor]) -> Iterator[None]:
    frozen = [(masters.parts[param], masters.flats[masters.parts[param].flat]) for param in params]
    around = _step_without if hasattr(wrapper, "fp32_groups") else _step_around
    with contextlib.ExitStack() as undo:
        for optimizer in filter(None, [wrapper.optimizer, getattr(wrapper, "backup_optimizer", None)] * bool(params)):
            step = functools.partial(around, optimizer, optimizer.step, frozen)
            undo.enter_context(replaced(optimizer, step=functools.update_wrapper(step, optimizer.step)))
        yield


def _step_without(optimizer: Any, step: Callable[..., Any], frozen: list[Any], *args: Any, **kwargs: Any) -> Any:
    """Steps with no gradient for the frozen ones, where each parameter has a master of its own."""
    for _, master in frozen:
        master.grad = None
    return step(*args, **kwargs)


def _step_around(optimizer: Any, step: Callable[..., Any], frozen: list[Any], *args: Any, **kwargs: Any) -> Any:
    stepped = {id(master) for group in optimizer.param_groups for master in group["params"]}
    with contextlib.ExitStack() as afterwards:
        for part, master in frozen:
            if id(master) in stepped and part.layout.start < part.layout.stop:
                saved = {key: part.of(tensor).clone() for key, tensor in _elementwise(optimizer, master).items()}
                afterwards.callback(_restore, optimizer, part, master, saved)
        return step(*args, **kwargs)


def _elementwise(optimizer: Any, master: torch.Tensor) -> dict[str, torch.Tensor]:
    """The master, and the state that has a number for each of its elements."""
    return {
        key: value
        for key, value in {"": master, **optimizer.state.get(master, {})}.items()
        if isinstance(value, torch.Tensor) and value.is_floating_point() and value.shape == master.shape
    }


def _restore(optimizer: Any, part: Part, master: torch.Tensor, saved: dict[str, torch.Tensor]) -> None:
    for key, tensor in _elementwise(optimizer, master).items():
        if key in saved:
            part.of(tensor).copy_(saved[key])
        elif key in ("momentum_buffer", "exp_avg", "exp_avg_sq"):  # new in this step, and weight decay has entered it
            part.of(tensor).zero_()
    param: Any = part.layout.param
    if hasattr(param, "ds_tensor") and not is_on_disk(param):  # DeepSpeed's CPU Adam may have written it already
        param.ds_tensor.data[: len(saved[""])].copy_(saved[""])
