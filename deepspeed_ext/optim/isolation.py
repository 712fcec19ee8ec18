"""Keeps the trial of an optimizer from touching anything real, and records the code path that it takes."""

from typing import Any

import torch

from .._torch import TorchDispatchMode, operator_arguments, tree_leaves


class Communicates(BaseException):
    """Passes the handlers that take an exception for a finding."""


class Isolation(TorchDispatchMode):
    """Stops collectives. Makes noise constant, since which element gets which draw is no dependence on shapes."""

    def __init__(self, guards_writes: bool) -> None:
        """`guards_writes` also stops writes to tensors that were not made in this mode, such as the model's weights."""
        super().__init__()
        self._mark = object() if guards_writes else None
        self.code_path: list[Any] = []  # each operator on tensors with no data, and the floats that it was given

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in operator.namespace:
            raise Communicates
        leaves = tree_leaves((args, kwargs))
        if any(isinstance(leaf, torch.Tensor) and leaf.is_meta for leaf in leaves):
            self.code_path.append((operator, *(leaf for leaf in leaves if type(leaf) is float)))
            if torch.Tag.data_dependent_output in operator.tags:
                return {torch.bool: True}.get(args[0].dtype, 1.0 if args[0].is_floating_point() else 1)
        if self._mark is not None:
            self._check_writes(operator, args, kwargs or {})
        result = operator(*args, **(kwargs or {}))
        for tensor in _dense_tensors(result) if self._mark is not None and _makes_new(operator) else ():
            vars(tensor.untyped_storage())["made_in"] = self._mark
        if torch.Tag.nondeterministic_seeded in operator.tags and isinstance(result, torch.Tensor):
            is_noise = result.is_floating_point() or "randint" in operator.name() or "random" in operator.name()
            return result.fill_(0.5) if is_noise else result
        return result

    def _check_writes(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> None:
        for position, argument in enumerate(operator_arguments(operator)):
            if argument.alias_info is not None and argument.alias_info.is_write:
                for tensor in _dense_tensors(args[position] if position < len(args) else kwargs.get(argument.name)):
                    if vars(tensor.untyped_storage()).get("made_in") is not self._mark:
                        raise PermissionError("a step hook writes to a tensor outside the optimizer")


def _makes_new(operator: Any) -> bool:
    return not operator.is_view or operator is torch.ops.aten.lift_fresh.default  # which `torch.tensor` calls


def _dense_tensors(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided]
