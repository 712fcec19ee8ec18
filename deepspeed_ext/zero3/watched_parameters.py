"""Notices when one module's forward reads a parameter of another, which it then needs whole."""

import functools
from typing import Any

from deepspeed.runtime.zero.parameter_offload import ZeROOrderedDict
from torch import nn
from torch.compiler import is_compiling, is_dynamo_compiling

from .._torch import PARAMETER_TABLE
from ..lazy import threads
from ..patching import Patches
from .fetcher import Fetcher
from .weight import WHOLE
from .zero_param import ZeroParam


class _WatchedParameters(ZeROOrderedDict):
    """A module's `_parameters`."""

    fetcher: Fetcher
    fetched: dict[int, ZeroParam]  # by the parameter's id

    def __getitem__(self, key: str) -> Any:
        param: Any = dict.__getitem__(self, key)
        if param is None or is_dynamo_compiling() or (each := self.fetched.get(id(param))) is None:
            return param
        is_there = each.bit & (holds := each.holds).mask and each.weight.state is WHOLE
        if not is_there and holds.calls and not is_compiling() and threads.has_claim():
            self.fetcher.reach_for(each)
        return param


def watch_parameters(model: nn.Module, fetcher: Fetcher, patches: Patches) -> None:
    fetched = {id(each.param): each for each in fetcher.gatherer.params if not each.is_persistent}

    for module in model.modules():
        table = dict((stock := getattr(module, PARAMETER_TABLE)).items())
        if any(id(param) in fetched for param in table.values()):
            table = _WatchedParameters(module, table)
            table.fetcher, table.fetched = fetcher, fetched
        patches.set(module, PARAMETER_TABLE, table)
        patches.on_undo(functools.partial(_copy_table, table, stock))


def _copy_table(source: dict[str, Any], target: dict[str, Any]) -> None:
    """The program may have added or replaced parameters since."""
    target.clear()
    target.update(source.items())
