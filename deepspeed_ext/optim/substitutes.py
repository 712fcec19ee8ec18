"""Lets the program's optimizer run on other tensors for a while. At all other times it has its own parameters."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from .nested import rebuilt
from .step_hooks import without_step_hooks
from .tree import OptimizerTree, per_param_keys


class Substitutes:
    """Owns what the optimizer's attributes are while it has the substitutes: its real `state`, among others."""

    def __init__(self, tree: OptimizerTree, states: Mapping[str, Any]) -> None:
        """`states` has the table that each member is to find as its `state`."""
        self._tree = tree
        self.of: dict[torch.Tensor, torch.Tensor] = {}
        self.are_shown = False
        self._inner: dict[tuple[int, str], tuple[dict[str, Any], Any]] = {}
        self._states = dict(states)

    def state_of(self, path: str | None = None) -> dict[Any, Any]:
        """By default the outermost."""
        return self._states[next(iter(self._states)) if path is None else path]

    def add(self, substitutes: Mapping[torch.Tensor, torch.Tensor]) -> None:
        """They will stand wherever the optimizer refers to their parameters, even by id."""
        self.of.update(substitutes)
        for param, substitute in substitutes.items():
            vars(substitute).update(self._tree.tags_of(param))
        ids = {id(param): id(substitute) for param, substitute in substitutes.items()}
        groups = list(self._tree.groups().values())
        known: dict[int, Any] = {id(param): substitute for param, substitute in substitutes.items()}
        known |= {id(group): group for group in groups}  # others refer to these, so they stay
        known |= {id(table): table for table in self._states.values()}
        places = [(group, per_param_keys(group)) for group in groups]
        for place, skipped in [*places, *((vars(member), ["state"]) for member in self._tree.members.values())]:
            for key in place.keys() - set(skipped):
                _, value = self._inner.get((id(place), key), (place, place[key]))
                if (new := rebuilt(value, lambda x: ids.get(x, x) if type(x) is int else x, known)) is not value:
                    self._set(place, key, new)

    @contextlib.contextmanager
    def shown(self, substitutes: Mapping[torch.Tensor, torch.Tensor]) -> Iterator[None]:
        """A block in which the groups hold only these, and no step hook runs."""
        with self._tree.showing(substitutes), without_step_hooks(self._tree.members.values()):
            members = {path: self._tree.members[path] for path in self._states}
            outer = {path: member.state for path, member in members.items()}
            for path, member in members.items():
                member.state = self._states[path]
            self._swap()
            self.are_shown = True
            try:
                yield
            finally:
                self.are_shown = False
                self._swap()
                for path, member in members.items():  # one may have handed its table to another
                    self._states[path], member.state = member.state, outer[path]

    def _set(self, place: dict[str, Any], key: str, value: Any) -> None:
        self._inner[id(place), key] = place, value

    def _swap(self) -> None:
        for (_, key), (place, value) in self._inner.items():
            self._set(place, key, place.get(key))
            place[key] = value
