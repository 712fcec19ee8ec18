"""Walks over what an optimizer keeps: containers, and helper objects such as GaLore's projector."""

import copy
import enum
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch

_SEQUENCES = (list, tuple, set, frozenset, deque)
_SHARED = (torch.Tensor, torch.nn.Module, torch.optim.Optimizer, type, enum.Enum, types.ModuleType)


def is_helper(value: Any) -> bool:
    """An object that is no more than its attributes."""
    is_opaque = isinstance(value, _SHARED) or callable(value) or hasattr(value, "__del__")
    return hasattr(value, "__dict__") and not is_opaque


def tensors_in(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], torch.Tensor]]:
    """Each with the keys that lead to it."""
    pending, seen = deque([(path, value)]), set()
    while pending:
        path, value = pending.popleft()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, torch.Tensor):
            yield path, value
        elif isinstance(value, _SEQUENCES):
            pending.extend(((*path, position), item) for position, item in enumerate(value))
        elif isinstance(value, dict) or is_helper(value):
            items = value if isinstance(value, dict) else vars(value)
            pending.extend(((*path, key), item) for key, item in items.items())


def rebuilt(value: Any, convert: Callable[[Any], Any], known: dict[int, Any], always: bool = False) -> Any:
    """`value` with its leaves and keys converted. A container in which nothing changes is kept, unless `always`.

    `known` maps ids to results, and is added to, so that what was shared stays shared.
    """
    if id(value) in known:
        return known[id(value)]
    if not isinstance(value, dict) and type(value) not in _SEQUENCES:
        return convert(value)
    known[id(value)] = value  # ends cycles
    before = [item for pair in value.items() for item in pair] if isinstance(value, dict) else list(value)
    after = [rebuilt(item, convert, known, always) for item in before]
    if not always and all(new is old for new, old in zip(after, before, strict=True)):
        return value
    result: Any
    if isinstance(value, dict):
        result = copy.copy(value)
        result.clear()
        result.update(zip(after[::2], after[1::2], strict=True))
    else:
        result = deque(after, value.maxlen) if isinstance(value, deque) else type(value)(after)
    known[id(value)] = result
    return result


def placed(key: Any, value: Any, device: torch.device, group: dict[str, Any]) -> Any:
    """A copy of one entry of a parameter's state, on `device`."""
    if isinstance(value, torch.Tensor):
        return value.detach().to(device if is_for_device(key, group) else "cpu", copy=True)
    value = copy.deepcopy(value)
    for _, tensor in tensors_in(value):
        tensor.data = tensor.to(device)
    return value


def is_for_device(key: Any, group: dict[str, Any]) -> bool:
    """As in torch, a step count stays on the host unless a kernel reads it."""
    return bool(key != "step" or group.get("fused") or group.get("capturable"))
