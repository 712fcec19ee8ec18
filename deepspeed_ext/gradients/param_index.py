"""Turns the `param` and `select` arguments into named parameters."""

import fnmatch
import re
from collections.abc import Callable, Iterable
from typing import TypeAlias

import torch

from ..errors import ArgumentError
from ..log import suggestion

Param: TypeAlias = str | torch.Tensor
Select: TypeAlias = Param | torch.nn.Module | Iterable["Select"] | None
Named: TypeAlias = dict[str, torch.Tensor]


class ParamIndex:
    """Owns the names of a model's parameters. `full_shape` knows their shapes while they are partitioned."""

    def __init__(self, module: torch.nn.Module, full_shape: Callable[[torch.Tensor], torch.Size]) -> None:
        self._module, self.full_shape = module, full_shape
        self.refresh()

    def refresh(self) -> None:
        self._by_name: Named = dict(self._module.named_parameters(remove_duplicate=False))
        self.params: Named = dict(self._module.named_parameters())  # a tied weight under its first name only
        self._name_of = {id(param): name for name, param in self.params.items()}

    def one(self, param: Param) -> tuple[str, torch.Tensor]:
        if isinstance(param, str):
            if param not in self._by_name:
                is_glob = fnmatch.filter(self._by_name, param)
                hint = " This call takes one parameter; items() takes a glob." if is_glob else self._near(param)
                raise ArgumentError(f"The model has no parameter named {param!r}.{hint}")
            return param, self._by_name[param]
        if not isinstance(param, torch.Tensor):
            raise ArgumentError(f"Expected a parameter or its name, not a {type(param).__name__}.")
        if id(param) not in self._name_of:
            raise ArgumentError("The tensor is not a parameter of this engine's model.")
        return self._name_of[id(param)], param

    def many(self, select: Select) -> Named:
        """Each parameter once, in the model's order. None is all trainable ones."""
        if select is None:
            return {name: param for name, param in self.params.items() if param.requires_grad}
        names: dict[int, str] = {}
        for name, param in self._matches(select):
            names.setdefault(id(param), name)
        return {names[id(param)]: param for param in self.params.values() if id(param) in names}

    def _matches(self, select: Select) -> list[tuple[str, torch.Tensor]]:
        if isinstance(select, str) and select not in self._by_name:
            if names := fnmatch.filter(self._by_name, select):
                return [self.one(name) for name in names]
            raise ArgumentError(f"select={select!r} matches no parameter of the model.{self._near(select)}")
        if isinstance(select, str | torch.Tensor):
            return [self.one(select)]
        if isinstance(select, torch.nn.Module):
            matches = [self.one(param) for param in select.parameters()]
        elif isinstance(select, Iterable):
            matches = [match for item in select for match in self._matches(item)]
        else:
            raise ArgumentError(
                f"select takes names, globs, parameters, modules and lists of those, not a {type(select).__name__}."
            )
        if not matches:
            raise ArgumentError(f"select matches no parameter: the {type(select).__name__} holds none.")
        return matches

    def _near(self, text: str) -> str:
        core = text.strip("*")
        containing = [name for name in self._by_name if core in name]
        words = set(re.findall(r"\w+", text))
        shared = {name: sum(map(len, words & set(name.split(".")))) for name in containing or self._by_name}
        most = max(shared.values(), default=0)
        return suggestion(core, [name for name, length in shared.items() if length == most], cutoff=0)
