"""Notices when one module's forward reads a parameter of another, which it then needs whole."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from deepspeed.runtime.zero.parameter_offload import ZeROOrderedDict
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from .._torch import PARAMETER_TABLE, version_of
from ..patching import Patches
from .fetcher import Fetcher
from .params import AVAILABLE

_version_when_taken_out = WeakIdKeyDictionary()


class _WatchedParameters(ZeROOrderedDict):
    """A module's `_parameters`. `on_read` is a closure, which a deep copy of the model does not look into."""

    on_read: Callable[[Any], None]

    def __getitem__(self, key: str) -> Any:
        param: Any = dict.__getitem__(self, key)
        if param is not None and not torch.compiler.is_compiling():
            self.on_read(param)
        return param

    def __delitem__(self, key: str) -> None:
        if (param := dict.get(self, key)) is not None:
            _version_when_taken_out[param] = version_of(param)
        super().__delitem__(key)


def was_only_parametrized(param: torch.Tensor, since: int) -> bool:
    """torch sets such a weight to itself, which counts as one write, and then takes it out of its module."""
    return _version_when_taken_out.get(param) == version_of(param) == since + 1


def watch_parameters(model: nn.Module, fetcher: Fetcher, outside: Callable[[Any], None], patches: Patches) -> None:
    """`outside` hears of each read that no forward makes."""
    fetched = {id(each.param): each for each in fetcher.gatherer.params if not each.is_persistent}

    def on_read(param: Any) -> None:
        if (each := fetched.get(id(param))) is None or (each.users and param.ds_status is AVAILABLE):
            return
        fetcher.reach_for(each) if fetcher.calls else outside(param)

    for module in model.modules():
        table = dict((stock := getattr(module, PARAMETER_TABLE)).items())
        if any(id(param) in fetched for param in table.values()):
            table = _WatchedParameters(module, table)
            table.on_read = on_read
        patches.set(module, PARAMETER_TABLE, table)
        patches.on_undo(functools.partial(_copy_table, table, stock))


def _copy_table(source: dict[str, Any], target: dict[str, Any]) -> None:
    """The program may have added or replaced parameters since."""
    target.clear()
    target.update(source.items())
