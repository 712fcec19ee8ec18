"""Gives tensors other data and another class, in place. csrc/python.cpp does the same for a whole list in one call."""

from typing import Any

import torch
from torch import nn

from .. import _torch


def rebind(tensors: list[Any], sources: list[torch.Tensor], kind: type, is_lazy: bool, is_transposed: bool) -> None:
    """As `tensor.data = source`, or `source.t()`. A lazy one's operators go to `kind.__torch_dispatch__`."""
    for tensor, source in zip(tensors, sources, strict=True):
        _torch.make_plain(tensor, nn.Parameter if isinstance(tensor, nn.Parameter) else torch.Tensor)
        tensor.data = source.t() if is_transposed else source
        if is_lazy:
            _torch.make_dispatching(tensor, kind)
