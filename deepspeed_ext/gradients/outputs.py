"""Finds the tensors in what a module returns."""

from collections.abc import Iterator
from typing import Any

import torch


def leaves_of(value: Any, objects_deep: int = 0) -> Iterator[Any]:
    """Opens the containers that DeepSpeed does, and other objects down to `objects_deep`."""
    if isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves_of(item, objects_deep)
    elif objects_deep and not isinstance(value, torch.Tensor) and not callable(value):
        for name in [*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ())]:
            yield from leaves_of(getattr(value, name, None), objects_deep - 1)
    else:
        yield value


def graph_outputs(outputs: Any) -> list[torch.Tensor]:
    """Those that backward can pass, also inside objects such as a dataclass or a distribution."""
    return list(filter(_is_in_graph, leaves_of(outputs, objects_deep=3)))


def hidden_outputs(outputs: Any) -> list[torch.Tensor]:
    """Those inside objects, if there are no others for DeepSpeed to hook."""
    return [] if any(map(_is_in_graph, leaves_of(outputs))) else graph_outputs(outputs)


def _is_in_graph(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.grad_fn is not None
