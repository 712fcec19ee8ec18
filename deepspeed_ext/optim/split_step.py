"""One step of an optimizer, taken as several calls of `step()` that each see some of the parameters.

Note [Shared values]: many optimizers count steps in the group or on themselves, and would count each call. So every
call starts from the values that the step began with, and what any call wrote holds once all are done.
"""

import contextlib
import random
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import numpy
import torch

from .nested import is_helper
from .tree import OptimizerTree

Address = tuple[str, Any]  # the path of a dict in the optimizer, and a key
_LARGEST_TENSOR = 64  # a larger one is no counter
_HELPER_DEPTH = 2  # a scheduler, and those that it chains


class _Value(NamedTuple):
    """A tensor is restored in place, because others may hold it."""

    held: Any
    content: Any

    def equals(self, other: "_Value") -> bool:
        if isinstance(self.held, torch.Tensor) or isinstance(other.held, torch.Tensor):
            return self.held is other.held and torch.equal(self.content, other.content)
        return self.held is other.held or bool(self.held == other.held)

    def write_to(self, place: dict[Any, Any], key: Any) -> None:
        if isinstance(self.held, torch.Tensor):
            self.held.data.copy_(self.content)
        place[key] = self.held


class SplitStep:
    def __init__(self, tree: OptimizerTree) -> None:
        self._tree = tree
        self._start = self._read()
        self._written: dict[Address, _Value] = {}

    def call(self, params: Collection[torch.Tensor], method: Callable[[], object]) -> None:
        try:
            with self._tree.showing({param: param for param in params}):
                method()
        finally:
            self._written |= self.undo()

    def undo(self) -> dict[Address, _Value]:
        """Returns what had changed."""
        start, places = self._start, places_in(self._tree)
        changed = {at: value for at, value in self._read().items() if at not in start or not value.equals(start[at])}
        for path, key in changed:
            if (path, key) in start:
                start[path, key].write_to(places[path], key)
            else:
                del places[path][key]
        return changed

    def finish(self) -> dict[Address, Any]:
        """Returns what the step wrote."""
        places = places_in(self._tree)
        for (path, key), value in self._written.items():
            value.write_to(places[path], key)
        return {address: value.held for address, value in self._written.items()}

    def _read(self) -> dict[Address, _Value]:
        return {
            (path, key): _Value(value, value.detach().clone() if isinstance(value, torch.Tensor) else None)
            for path, place in places_in(self._tree).items()
            for key, value in place.items()
            if isinstance(key, str) and _is_small(value)
        }


def places_in(tree: OptimizerTree) -> dict[str, dict[Any, Any]]:
    """The dicts that may hold shared values."""
    tables = tree.tables()
    inner = {
        f"{path}.{key}": value
        for path, table in tables.items()
        for key, value in table.items()
        if isinstance(key, str) and isinstance(value, dict)
    }
    attributes = {path: vars(member) for path, member in tree.members.items()}
    helpers = dict(each for path, member in tree.members.items() for each in _helpers_of(member, path, _HELPER_DEPTH))
    return attributes | helpers | tree.groups() | tables | inner


def _helpers_of(owner: Any, path: str, depth: int) -> Iterator[tuple[str, dict[str, Any]]]:
    """The attributes of the objects that an optimizer holds, such as a scheduler that its step advances."""
    for name, value in vars(owner).items() if depth else ():
        items = {f"{name}.{n}": item for n, item in enumerate(value[:8])} if type(value) in (list, tuple) else {}
        for place, item in (items or {name: value}).items():
            if is_helper(item) and not isinstance(item, dict | list):
                yield f"{path}{place}", vars(item)
                yield from _helpers_of(item, f"{path}{place}.", depth - 1)


def _is_small(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.numel() <= _LARGEST_TENSOR and not value.requires_grad
    if isinstance(value, tuple) or type(value) is list:  # a list only if it is replaced, as `_last_lr` is
        return len(value) <= _LARGEST_TENSOR and all(isinstance(item, int | float | None) for item in value)
    return isinstance(value, int | float | str | numpy.number | None)


@contextlib.contextmanager
def own_random_numbers(seed: int, device: torch.device) -> Iterator[None]:
    """Ranks step different parameters. Draws from the program's generators would leave those different on each."""
    python_state, numpy_state = random.getstate(), numpy.random.get_state()
    seed %= 2**32
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        torch.default_generator.manual_seed(seed)
        if device.type != "cpu":
            module = torch.get_device_module(device)
            getattr(module, "manual_seed", module.manual_seed_all)(seed)  # a backend need have only the second
        random.seed(seed)
        numpy.random.seed(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            numpy.random.set_state(numpy_state)
