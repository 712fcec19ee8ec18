"""A call of a torch function or operator, as data."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch

# These take only a type or a shape from their other tensors.
_READ_ONE_TENSOR = frozenset("to type_as expand_as view_as reshape_as".split())


class Call(NamedTuple):
    name: str  # with no underscores at its ends
    func: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    in_place: bool

    def operands(self) -> list[torch.Tensor]:
        if self.name in _READ_ONE_TENSOR:
            return [self.args[0]]
        return tensors_in((*self.args, *self.kwargs.values()) if self.kwargs else self.args)

    def outputs(self, result: Any) -> list[torch.Tensor]:
        return [result] if isinstance(result, torch.Tensor) else tensors_in([self.args[0] if self.in_place else result])

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def replace(self, convert: Callable[[Any], Any], kind: Any = torch.Tensor) -> "Call":
        """The same call, with each argument of that kind converted."""
        kwargs = self.kwargs and {key: mapped(convert, value, kind) for key, value in self.kwargs.items()}
        return Call(self.name, self.func, mapped(convert, self.args, kind), kwargs, self.in_place)

    def run(self) -> Any:
        return self.func(*self.args, **self.kwargs)


def describe(func: Callable[..., Any]) -> tuple[str, bool]:
    """A function's plain name, and whether it writes to its first argument."""
    name = getattr(func, "__name__", "").partition(".")[0]
    if name == "__get__":
        return getattr(func.__self__, "__name__", "get"), False  # type: ignore[attr-defined]
    if name in ("__setitem__", "__iand__", "__ior__", "__ixor__", "__ipow__"):
        return name.strip("_").removeprefix("i"), True
    return name.strip("_"), name.endswith("_") and not name.endswith("__")


def tensors_in(values: Iterable[Any]) -> list[torch.Tensor]:
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(value)
    return found


def tensors_within(value: Any, depth: int = 4) -> list[torch.Tensor]:
    """Also in mappings and in objects' attributes, as a model may return them."""
    if isinstance(value, torch.Tensor):
        return [value]
    if not depth or isinstance(value, torch.nn.Module):
        return []
    if not isinstance(value, list | tuple):
        value = (value if isinstance(value, Mapping) else getattr(value, "__dict__", {})).values()
    return [tensor for item in value for tensor in tensors_within(item, depth - 1)]


def mapped(convert: Callable[[Any], Any], value: Any, kind: Any = torch.Tensor) -> Any:
    if isinstance(value, kind):
        return convert(value)
    if type(value) in (list, tuple):
        return type(value)([mapped(convert, item, kind) for item in value])
    return value
