"""A copy of an optimizer that steps other tensors, and shares nothing with it that a step would change.

`copy.deepcopy` will not do: it drops an optimizer's own attributes, and would copy a model that those refer to.
"""

import copy
import random
import types
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy
import torch

from .nested import is_helper, rebuilt
from .step_hooks import is_hook_table
from .tree import OptimizerTree, is_state

_DEPTH = 3  # of helper objects; any deeper are more likely a trainer's or a logger's
_LARGEST_COPY = 1 << 20
_GENERATORS = (torch.Generator, random.Random, numpy.random.Generator, numpy.random.RandomState)


def miniature(tree: OptimizerTree, substitutes: Mapping[torch.Tensor, torch.Tensor]) -> OptimizerTree:
    """Copies the groups in which some parameter has a substitute. The copy has no hooks."""
    for member in tree.members.values():
        if hasattr(member, "__del__"):
            raise TypeError(f"{type(member).__name__} holds resources that a copy would share")
    copier = _Copier(tree, substitutes)
    for member in tree.members.values():
        copied = vars(copier.copy(member))
        for name, value in vars(member).items():
            if name not in ("step", "zero_grad"):  # a scheduler's wrapper, and the engine's
                copied[name] = OrderedDict() if is_hook_table(name, value) else copier.copy(value)
    small = OptimizerTree(copier.copy(tree.root))
    small.keep_only(set(substitutes.values()))
    for member in small.members.values():
        member.param_groups[:] = [group for group in member.param_groups if group["params"]]
    return small


class _Copier:
    def __init__(self, tree: OptimizerTree, substitutes: Mapping[torch.Tensor, torch.Tensor]) -> None:
        params = [param for group in tree.groups().values() for param in group["params"]]
        absent = {param: torch.nn.Parameter(torch.empty(0)) for param in params if param not in substitutes}
        self._known: dict[int, Any] = {id(param): other for param, other in {**absent, **substitutes}.items()}
        self._ids = {key: id(other) for key, other in self._known.items()}
        self._known |= {id(member): object.__new__(type(member)) for member in tree.members.values()}
        self._depth = 0
        for path, table in tree.tables().items():
            if is_state(path):
                self._copy_state(table, substitutes)

    def copy(self, value: Any) -> Any:
        return rebuilt(value, self._copy_leaf, self._known, always=True)

    def _copy_state(self, table: dict[Any, Any], substitutes: Mapping[torch.Tensor, torch.Tensor]) -> None:
        """A constructor may have made state already. If it cannot be shrunk, the optimizer must make it anew."""
        copied = self._known[id(table)] = copy.copy(table)
        copied.clear()
        for key, state in table.items():
            if not isinstance(key, torch.Tensor):
                copied[key] = self.copy(state)
            elif key in substitutes and isinstance(state, dict):
                large = {name: v for name, v in state.items() if isinstance(v, torch.Tensor) and v.numel() != 1}
                if all(value.shape == key.shape for value in large.values()):
                    shrunk = {name: _shrunk(value, substitutes[key]) for name, value in large.items()}
                    copied[substitutes[key]] = {n: shrunk[n] if n in shrunk else self.copy(v) for n, v in state.items()}

    def _copy_leaf(self, value: Any) -> Any:
        if type(value) is int:
            return self._ids.get(value, value)
        if isinstance(value, types.MethodType) and id(value.__self__) in self._known:
            return types.MethodType(value.__func__, self._known[id(value.__self__)])
        if isinstance(value, torch.Tensor):
            if value.numel() > _LARGEST_COPY:
                return torch.empty_like(value, device="meta")
            return self._known.setdefault(id(value), value.detach().clone())
        if isinstance(value, (*_GENERATORS, numpy.ndarray)):
            return self._known.setdefault(id(value), copy.deepcopy(value))
        return self._copy_helper(value) if is_helper(value) and self._depth < _DEPTH else value

    def _copy_helper(self, helper: Any) -> Any:
        try:
            copied = self._known[id(helper)] = object.__new__(type(helper))
        except TypeError:  # a class written in C
            return helper
        self._depth += 1
        vars(copied).update({name: self.copy(value) for name, value in vars(helper).items()})
        self._depth -= 1
        return copied


def _shrunk(state: torch.Tensor, param: torch.Tensor) -> torch.Tensor:
    """Repeats the first elements, which keeps a mask's density."""
    if not state.numel():
        return torch.zeros_like(param.detach(), dtype=None if state.is_floating_point() else state.dtype)
    first = state.detach().reshape(-1)[: param.numel()].nan_to_num().to(param.device)
    values = first.repeat(-(-param.numel() // len(first)))[: param.numel()].view(param.shape)
    return values.to(param.dtype) if state.is_floating_point() else values
