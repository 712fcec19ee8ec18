"""Gradients that arise in a forward pass, because an `autograd.Function` runs a backward pass of its own there.

DeepSpeed's `TiledFusedLogitsLoss` does so for the head. It cannot know yet what its loss will be multiplied by: the
loss scale, the share of the window, a weight of the program's. So those gradients wait until backward reaches the
function, which brings that factor.
"""

import contextlib
import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from .._torch import backward_reaches_all_leaves, keeps_graph, outside_function_forward
from ..errors import WindowError
from ..patching import Patches

_WAITING = "deepspeed_ext: gradients from forward"


class ForwardGradients:
    """Owns the hooks that keep such a gradient apart from what `.grad` held before."""

    def __init__(self, is_receiving: Callable[[], bool], patches: Patches) -> None:
        self._is_receiving, self._patches = is_receiving, patches
        self._earlier: dict[torch.Tensor, torch.Tensor | None] = {}  # for each parameter that has a hook

    def take(self, param: torch.Tensor, is_mixed: bool) -> bool:
        """Whether the gradient in `.grad` is of that kind. `is_mixed` says that `.grad` held one of the window's."""
        if (node := _function_in_forward()) is None:
            return False
        if param not in self._earlier:
            self._earlier[param] = None
            self._patches.add_hook(param.register_hook(functools.partial(_park, weakref.ref(self), weakref.ref(param))))
            if is_mixed:
                raise WindowError(
                    f"{node.name()} ran a backward pass inside forward for the first time in the middle of a window, "
                    "and the engine cannot scale that gradient now. Call engine.grads.discard(); from then on it can."
                )
        if _WAITING not in node.metadata:
            node.metadata[_WAITING] = {}
            node.register_prehook(functools.partial(_deliver, node.metadata[_WAITING]))
        waiting, grad = node.metadata[_WAITING], param.grad
        waiting[param] = waiting[param].add_(grad) if param in waiting else grad
        earlier, self._earlier[param], param.grad = self._earlier[param], None, None
        if earlier is not None:
            with _shaped_like(param, earlier):
                param.grad = earlier
        return True

    def park(self, param: torch.Tensor) -> None:
        if self._is_receiving() and param.grad is not None and _function_in_forward() is not None:
            self._earlier[param], param.grad = param.grad, None


def _park(owner: Any, param: Any, grad: torch.Tensor | None) -> None:
    if grad is not None and owner() is not None:
        owner().park(param())


def _function_in_forward() -> Any:
    """Its `ctx`, which is its node in the graph. On an accelerator, autograd calls us from a thread of its own."""
    if outside_function_forward():
        return None
    frames = [inspect.currentframe(), *sys._current_frames().values()]
    return next(filter(None, map(_innermost_function, frames)), None)


def _innermost_function(frame: Any) -> Any:
    while frame is not None:
        code = frame.f_code
        first = frame.f_locals.get(code.co_varnames[0]) if code.co_name == "forward" and code.co_argcount else None
        if isinstance(first, BackwardCFunction):
            return first
        frame = frame.f_back
    return None


def _deliver(waiting: dict[torch.Tensor, torch.Tensor], output_grads: tuple[torch.Tensor | None, ...]) -> None:
    factors = [grad for grad in output_grads if grad is not None]
    if not factors or not backward_reaches_all_leaves():
        return
    factor = factors[0].reshape(()) if factors[0].numel() == 1 else 1  # only a loss has one factor for all
    for param, grad in waiting.items():
        with _shaped_like(param, grad):
            torch.autograd.backward(param, grad * factor)
    if not keeps_graph():
        waiting.clear()


@contextlib.contextmanager
def _shaped_like(param: torch.Tensor, grad: torch.Tensor) -> Iterator[None]:
    """A gradient must have its parameter's shape, which one that ZeRO-3 has partitioned lacks."""
    if param.shape == grad.shape:
        yield
        return
    empty = param.data
    param.data = placeholder = empty.new_full((), torch.nan).expand(grad.shape)
    try:
        yield
    finally:
        if param.data_ptr() == placeholder.data_ptr():  # or it has been gathered meanwhile
            param.data = empty
