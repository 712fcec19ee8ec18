"""Notices when one module's forward reads a parameter of another, which it then needs whole."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from deepspeed.runtime.zero.parameter_offload import ZeROOrderedDict
from torch import nn

from .._torch import PARAMETER_TABLE
from ..lazy import threads
from ..patching import Patches
from .fetcher import Fetcher
from .weight import WHOLE


class _WatchedParameters(ZeROOrderedDict):
    """A module's `_parameters`. `on_read` is a closure, which a deep copy of the model does not look into."""

    on_read: Callable[[Any], None]

    def __getitem__(self, key: str) -> Any:
        param: Any = dict.__getitem__(self, key)
        if param is not None and not torch.compiler.is_compiling():
            self.on_read(param)
        return param


def watch_parameters(model: nn.Module, fetcher: Fetcher, patches: Patches) -> None:
    fetched = {id(each.param): each for each in fetcher.gatherer.params if not each.is_persistent}

    def on_read(param: Any) -> None:
        if (each := fetched.get(id(param))) is None or (each.users and each.weight.state is WHOLE):
            return
        if fetcher.calls and threads.has_claim():
            fetcher.reach_for(each)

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
