"""An optimizer with those inside it, as when one class steps Muon and AdamW in turn."""

import contextlib
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from typing import Any

import torch

from .step_hooks import is_hook_table

Group = dict[str, Any]
_BY_ID = "[id]"  # ends the path of a table whose keys are the ids of parameters


class OptimizerTree:
    def __init__(self, root: Any, foreign_tags: tuple[str, ...] = ()) -> None:
        """Attributes of parameters that begin with one of `foreign_tags` are not meant for the optimizer."""
        self.root, self._foreign_tags = root, foreign_tags
        self.members: dict[str, Any] = {}  # by the attributes that lead to each: "" and, say, "optimizers.0."
        self._find_members(root, "")

    def _find_members(self, optimizer: Any, path: str) -> None:
        self.members[path] = optimizer
        for name, value in vars(optimizer).items():
            inner = enumerate(value) if isinstance(value, list | tuple) else ()
            items = value.items() if isinstance(value, dict) else inner
            for place, item in [(name, value), *((f"{name}.{key}", item) for key, item in items if _is_name(key))]:
                if isinstance(item, torch.optim.Optimizer) and all(item is not m for m in self.members.values()):
                    self._find_members(item, f"{path}{place}.")

    @property
    def name(self) -> str:
        """With its package, if it could be taken for one of torch's, as GaLore's AdamW could."""
        kind = type(self.root)
        is_namesake = getattr(torch.optim, kind.__name__, kind) is not kind
        return f"{kind.__module__.partition('.')[0]}.{kind.__name__}" if is_namesake else kind.__name__

    def holder_of(self, attribute: str) -> Any:
        """The outermost member that has it itself. A wrapper may only pass on the `state` of the optimizer inside."""
        return next(member for member in self.members.values() if attribute in vars(member))

    def groups(self) -> dict[str, Group]:
        """By path. One that several members share comes once."""
        found: dict[int, tuple[str, Group]] = {}
        for path, member in self.members.items():
            for position, group in enumerate(member.param_groups):
                found.setdefault(id(group), (f"{path}param_groups.{position}", group))
        return dict(found.values())

    def tables(self) -> dict[str, dict[Any, Any]]:
        """The dicts that may hold state by parameter: `state`, and any other attribute."""
        found: dict[int, tuple[str, dict[Any, Any]]] = {}
        for path, member in self.members.items():
            for name, value in vars(member).items():
                if isinstance(value, dict) and not is_hook_table(name, value):
                    found.setdefault(id(value), (path + name, value))
        return dict(found.values())

    def states(self, params: Iterable[torch.Tensor]) -> dict[torch.Tensor, dict[str, Any]]:
        """What each table has on each parameter."""
        found: dict[torch.Tensor, dict[str, Any]] = {param: {} for param in params}
        by_id = {id(param): state for param, state in found.items()}
        for path, table in self.tables().items():
            for key, value in table.items():
                if id(key) in by_id:
                    by_id[id(key)][path] = value
                elif type(key) is int and key in by_id:
                    by_id[key][path + _BY_ID] = value
        return found

    def set_states(self, states: Mapping[torch.Tensor, Mapping[str, Any]]) -> None:
        tables = self.tables()
        for param, before in self.states(states).items():
            for path in {**before, **states[param]}:
                table, key = tables[path.removesuffix(_BY_ID)], id(param) if path.endswith(_BY_ID) else param
                table.pop(key, None)
                if path in states[param]:
                    table[key] = states[param][path]

    def kinds(self) -> dict[torch.Tensor, Hashable]:
        """Parameters of one kind are likely to be stepped by one algorithm, so their costs go by their sizes."""
        kinds: dict[torch.Tensor, list[Hashable]] = {}
        for path, member in self.members.items():
            for group in member.param_groups:
                for param in group["params"]:
                    kinds.setdefault(param, [_flags(self.tags_of(param))]).append((path, _switches(group)))
        for param, states in self.states(kinds).items():
            kinds[param] += [_switches(state) for state in states.values() if isinstance(state, dict)]
        return {param: tuple(kind) for param, kind in kinds.items()}

    def tags_of(self, param: torch.Tensor) -> dict[str, Any]:
        """What a program has noted on a parameter for its optimizer."""
        tags = {key: value for key, value in vars(param).items() if isinstance(value, int | float | str | tuple)}
        return {key: value for key, value in tags.items() if not key.startswith(self._foreign_tags)}

    def keep_only(self, params: Collection[torch.Tensor]) -> None:
        for group in self.groups().values():
            kept = [position for position, param in enumerate(group["params"]) if param in params]
            for key in per_param_keys(group):
                group[key] = [group[key][position] for position in kept]

    @contextlib.contextmanager
    def showing(self, substitutes: Mapping[torch.Tensor, torch.Tensor]) -> Iterator[None]:
        """A block in which the groups have the substitutes of their parameters. Those with none are left out."""
        lists = [(group, {key: group[key] for key in per_param_keys(group)}) for group in self.groups().values()]
        self.keep_only(substitutes)
        for group, _ in lists:
            group["params"] = [substitutes[param] for param in group["params"]]
        try:
            yield
        finally:
            for group, before in lists:
                group.update(before)


def is_state(path: str) -> bool:
    return path.rpartition(".")[2] == "state"


def per_param_keys(group: Group) -> list[str]:
    """The parameters, and lists of their names such as torch's "param_names"."""
    count = len(group["params"])
    lists = {key: value for key, value in group.items() if isinstance(value, list) and len(value) == count}
    return ["params", *(key for key, value in lists.items() if key != "params" and all(map(_is_text, value)))]


def _flags(tags: dict[str, Any]) -> Hashable:
    return tuple(sorted(key for key, value in tags.items() if value is True and not key.startswith("_")))


def _switches(options: Mapping[Any, Any]) -> Hashable:
    """The keys, and such values as choose between algorithms."""
    chooses = {key: isinstance(value, bool | str) and "name" not in str(key) for key, value in options.items()}
    return frozenset((key, options[key] if is_choice else None) for key, is_choice in chooses.items())


def _is_name(key: Any) -> bool:
    return isinstance(key, int | str)


def _is_text(value: Any) -> bool:
    return isinstance(value, str)
