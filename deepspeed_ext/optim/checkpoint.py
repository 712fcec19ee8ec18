"""The state of a `WholeOptimizer`, by parameter name, so that any number of ranks can share it out again.

The optimizer's own `state_dict` numbers the parameters that this rank happens to have, and a class that steps several
optimizers gives it a form of its own. docs/checkpoints.md has the format.
"""

import copy
from collections.abc import Sequence
from typing import Any

import torch

from ..errors import ArgumentError, UnsupportedError
from ..log import listing
from .nested import is_for_device, rebuilt, tensors_in
from .split_step import Address, places_in
from .tree import is_state, per_param_keys
from .whole import WholeOptimizer

VERSION = 1
KEY = "whole_optimizer"  # in the state dict of DeepSpeed's wrapper
_PARAMETER = "\0parameter "  # and its name stand for one in a shared value, such as a table that is keyed by them
Saved = dict[str, Any]


def save(whole: WholeOptimizer) -> Saved:
    """This rank's part. Like any `state_dict`, it refers to the live tensors."""
    with whole.shown():
        return _save(whole)


def _save(whole: WholeOptimizer) -> Saved:
    places, states = places_in(whole.tree), whole.tree.states(whole.own.values())
    shared = {(path, key): places[path][key] for path, key in _shared_addresses(whole) if key in places.get(path, ())}
    names = {id(param): _PARAMETER + layout.name for layout, param in whole.own.items()}
    return {
        "version": VERSION,
        "optimizer": whole.tree.name,
        "steps": whole.steps,
        "seed": whole.seed,
        "shapes": {layout.name: tuple(layout.shape) for layout in whole.owners},
        "groups": list(whole.tree.groups()),
        "state": {layout.name: states[param] for layout, param in whole.own.items()},
        "shared": {address: rebuilt(value, lambda leaf: leaf, dict(names)) for address, value in shared.items()},
        "written": dict(whole.written),
    }


def check(whole: WholeOptimizer, saved: Saved) -> None:
    """Refuses another optimizer's state. Every rank's part gives the same answer."""
    if saved["version"] != VERSION:
        raise UnsupportedError(f"The optimizer's state has version {saved['version']}. Upgrade deepspeed_ext.")
    shapes = {layout.name: tuple(layout.shape) for layout in whole.owners}
    if others := sorted({name for name, _ in shapes.items() ^ saved["shapes"].items()}):
        raise ArgumentError(f"The checkpoint's optimizer trained other parameters, or shapes: {listing(others)}.")
    if saved["optimizer"] != whole.tree.name:
        cause = f"is that of {saved['optimizer']}, not of {whole.tree.name}"
    elif saved["groups"] != list(whole.tree.groups()):
        cause = f"has {len(saved['groups'])} parameter groups, and this one has {len(whole.tree.groups())}"
    else:
        return
    raise ArgumentError(f"The optimizer's state in the checkpoint {cause}. Pass load_optimizer_states=False.")


def is_own_part(whole: WholeOptimizer, saved: Saved) -> bool:
    """Whether it has the parameters that this rank owns now."""
    return saved["state"].keys() == {layout.name for layout in whole.own}


def own_part(whole: WholeOptimizer, parts: Sequence[Saved]) -> Saved:
    """From the parts of all ranks. A group's counter may have stood still on one that had none of its parameters."""
    states = {name: state for part in parts for name, state in part["state"].items()}
    shared: dict[Address, Any] = {}
    written: dict[Address, int] = {}
    for part in parts:
        later = {address: step for address, step in part["written"].items() if step > written.get(address, 0)}
        shared = part["shared"] | shared | {at: value for at, value in part["shared"].items() if at in later}
        shared = {at: _with_entries_of(value, part["shared"].get(at)) for at, value in shared.items()}
        written |= later
    own = {layout.name: states[layout.name] for layout in whole.own}
    return parts[0] | {"state": own, "shared": shared, "written": written}


def _with_entries_of(table: Any, other: Any) -> Any:
    """Adds another rank's entries for its parameters."""
    if not isinstance(table, dict) or not isinstance(other, dict):
        return table
    return table | {key: value for key, value in other.items() if _is_parameter(key)}


def _is_parameter(value: Any) -> bool:
    return isinstance(value, str) and value.startswith(_PARAMETER)


def load(whole: WholeOptimizer, saved: Saved) -> None:
    with whole.shown():
        _load(whole, saved)


def _load(whole: WholeOptimizer, saved: Saved) -> None:
    states, shared = copy.deepcopy((saved["state"], saved["shared"]))
    own = {_PARAMETER + layout.name: param for layout, param in whole.own.items()}
    for value in (value for value in shared.values() if isinstance(value, dict)):
        for name in list(filter(_is_parameter, value)):
            _move(value[name], whole.device, {}) if name in own else value.pop(name)
    shared = rebuilt(shared, lambda leaf: own.get(leaf, leaf) if _is_parameter(leaf) else leaf, {})
    groups = {param: group for group in whole.tree.groups().values() for param in group["params"]}
    for layout, param in whole.own.items():
        _move(states[layout.name], whole.device, groups.get(param, {}))
    whole.tree.set_states({param: states[layout.name] for layout, param in whole.own.items()})
    places = places_in(whole.tree)
    for path, key in whole.written.keys() - shared.keys():  # by steps that the checkpoint comes before
        if path not in whole.tree.members:
            places.get(path, {}).pop(key, None)
    for (path, key), value in shared.items():
        if path in places:  # else it is in a dict that is itself among the values
            if isinstance(value, torch.Tensor):
                value.data = value.to(getattr(places[path].get(key), "device", whole.device))
            places[path][key] = value
    whole.steps, whole.seed, whole.written = saved["steps"], saved["seed"], dict(saved["written"])


def _shared_addresses(whole: WholeOptimizer) -> list[Address]:
    """What any optimizer's `state_dict` has, and the attributes that steps change."""
    groups, tables = whole.tree.groups(), whole.tree.tables()
    options = [(path, key) for path, group in groups.items() for key in group if key not in per_param_keys(group)]
    states = [(path, key) for path, table in tables.items() if is_state(path) for key in table if isinstance(key, str)]
    own = set(map(id, whole.own.values()))
    nested = [(at, key) for at, table in tables.items() for key, value in table.items() if _has_keys(value, own)]
    return list(dict.fromkeys([*options, *states, *(at for at in nested if isinstance(at[1], str)), *whole.written]))


def _has_keys(table: Any, ids: set[int]) -> bool:
    return isinstance(table, dict) and not ids.isdisjoint(map(id, table))


def _move(state: Any, device: torch.device, group: dict[str, Any]) -> None:
    for path, tensor in tensors_in(state):
        if is_for_device(path[-1] if path else None, group):
            tensor.data = tensor.to(device)
