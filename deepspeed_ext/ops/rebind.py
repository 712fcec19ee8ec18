"""What stage 3 does to each weight in a pass. csrc/python.cpp makes the same calls without torch's bindings."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .. import _torch


def rebind(tensors: list[Any], sources: list[torch.Tensor], kind: type, is_lazy: bool, is_transposed: bool) -> None:
    """As `tensor.data = source`, or `source.t()`. A lazy one's operators go to `kind.__torch_dispatch__`."""
    for tensor, source in zip(tensors, sources, strict=True):
        _torch.make_plain(tensor, kind)
        _torch.DATA.__set__(tensor, source.t() if is_transposed else source)
        if is_lazy:
            _torch.make_dispatching(tensor, kind)


def watch_writes(tensor: torch.Tensor) -> bool:
    """Looked up at each call, because the plan replaces it."""
    return _torch.watch_writes(tensor)


def is_unwritten(param: torch.Tensor, whole: torch.Tensor) -> bool:
    """It still shows `whole`, to which nothing has written since `watch_writes`."""
    return _torch.is_unwritten(param) and param.is_set_to(whole)


class Rebinding(NamedTuple):
    rebind: Callable[..., None] = rebind
    watch_writes: Callable[[torch.Tensor], bool] = watch_writes
    is_unwritten: Callable[[torch.Tensor, torch.Tensor], bool] = is_unwritten


IN_PYTHON = Rebinding()
