"""The optimizer as DeepSpeed's checkpoints have it: with flat tensors for parameters. docs/checkpoints.md has more.

What that form has no place for goes under `KEY`, which DeepSpeed ignores: each parameter's own entries, such as its
step count, and the master weights of those that have joined the optimizer late.
"""

import collections
import contextlib
import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ..errors import ArgumentError, UnsupportedError
from ..log import listing
from ..patching import replaced
from .flat_state import IN_FLAT, Elements, FlatState
from .masters import Masters, Part
from .sharded import ShardedOptimizer
from .tree import per_param_keys

KEY = "by_parameter"  # in the state dict of DeepSpeed's wrapper
VERSION = 1
# An optimizer of flat tensors and ds_to_universal fail on this. An empty one they would take silently.
_NOT_FLAT = {"state": {0: {}}, "param_groups": []}
Record = dict[str, Any]


class FlatFiles:
    """Owns the flat tensors that DeepSpeed had put into each of the optimizer's groups, by the group's position."""

    def __init__(self, sharded: ShardedOptimizer, flats: Mapping[int, list[torch.Tensor]]) -> None:
        self._sharded, self._optimizer, self._masters, self._flats = sharded, sharded.optimizer, sharded.masters, flats
        self._first_groups = list(self._optimizer.param_groups)  # the program may remove some, or move parameters
        self._first_names = _names_by_group(self._masters, self._first_groups)
        self._is_shown = False

    @contextlib.contextmanager
    def shown(self) -> Iterator[None]:
        """A block in which the optimizer has the groups that DeepSpeed gave it, and no state."""
        if self._is_shown:
            yield
            return
        own = self._optimizer.param_groups
        own = [*own, *self._first_groups[len(own) :]]
        groups = [own[number] | {"params": list(flats)} for number, flats in self._flats.items()]
        self._is_shown = True
        try:
            with (
                replaced(self._sharded.tree.holder_of("param_groups"), param_groups=groups),
                replaced(self._sharded.tree.holder_of("state"), state=collections.defaultdict(dict)),
            ):
                yield
        finally:
            self._is_shown = False

    @contextlib.contextmanager
    def saving(self) -> Iterator[Record]:
        """As `shown`, but with the state. Yields the record."""
        state, masters = self._sharded.flat_state, self._masters
        entries = [state.flat_entries(flat) if state else None for flat in range(masters.first_late)]
        record = self._record(state, is_flat=None not in entries)
        others = {key: value for key, value in self._sharded.other_state().items() if isinstance(key, str)}
        with self.shown(), contextlib.ExitStack() as undo:
            self._optimizer.state.update({masters.flats[n]: each for n, each in enumerate(entries) if each} | others)
            if not record["is_flat"]:
                undo.enter_context(replaced(self._optimizer, state_dict=_NOT_FLAT.copy))
            yield record

    @contextlib.contextmanager
    def loading(self, record: Record | None, with_state: bool) -> Iterator[None]:
        """Around DeepSpeed's load of a file that is cut as this engine would cut it."""
        optimizer, state = self._optimizer, self._sharded.flat_state
        check_version(record)
        if with_state and not self.fits(record):
            differing = late_of(record).keys() - {part.layout.name for part in self._masters.late_parts()}
            raise ArgumentError(
                f"the optimizer that saved took on {listing(sorted(differing or late_of(record)))} after "
                "initialize. Do the same before you load, or pass load_optimizer_states=False"
            )
        is_flat = state is not None and (record is None or record["is_flat"])
        with self.shown(), replaced(optimizer, load_state_dict=self.read if is_flat else lambda state_dict: None):
            yield
            groups, loaded = optimizer.param_groups, optimizer.state
        for part in self._masters.late_parts():
            if (late := late_of(record).get(part.layout.name)) and _is_own(late, part):
                part.of(self._masters.flats[part.flat]).copy_(late["master"])
            else:  # it joined after the save
                part.of(self._masters.flats[part.flat]).copy_(self._masters.own_weights(part))
        if with_state and state is not None:
            self._set_options(record, dict(zip(self._flats, groups, strict=True)) if is_flat else {})
            self._sharded.load_flat_state(*self._by_part(state, loaded, record), loaded)

    def read(self, state_dict: dict[str, Any]) -> None:
        """Inside `shown`. The optimizer loads it for tensors on the host, so that the device never has it twice."""
        optimizer = self._optimizer
        flats = [flat for group in optimizer.param_groups for flat in group["params"]]
        blanks = {flat: torch.empty((), dtype=flat.dtype, device="cpu").expand(flat.shape) for flat in flats}
        for group in optimizer.param_groups:
            group["params"] = [blanks[flat] for flat in group["params"]]
        self._sharded.own_methods["load_state_dict"](state_dict)
        flat_of = {blank: flat for flat, blank in blanks.items()}
        for group in optimizer.param_groups:
            group["params"] = [flat_of[blank] for blank in group["params"]]
        optimizer.state.update(
            {flat: optimizer.state.pop(blank) for blank, flat in flat_of.items() if blank in optimizer.state}
        )

    def fits(self, record: Record | None) -> bool:
        """Whether the parameters that had joined late have done so here too, and are cut alike."""
        parts = {part.layout.name: part for part in self._masters.late_parts()}
        return all(name in parts and _is_own(late, parts[name]) for name, late in late_of(record).items())

    def load(
        self,
        states: Mapping[Part, dict[str, Any]],
        inner: dict[str, Any],
        record: Record | None,
        options: Mapping[int, dict[str, Any]],
    ) -> None:
        """`inner` is the optimizer's state dict without the parameters' state. It may have keys of the class's own."""
        if inner.keys() - {"state", "param_groups"}:
            with self.shown():
                self.read(inner | {"param_groups": self._optimizer.state_dict()["param_groups"]})
        self._set_options(record, options)
        self._sharded.load_flat_state(states, {}, inner["state"])

    def _set_options(self, record: Record | None, options: Mapping[int, dict[str, Any]]) -> None:
        """`options` are those of some groups, by position. The record has those that DeepSpeed has never seen."""
        groups = self._optimizer.param_groups
        recorded = record["options"] if record and len(record["options"]) == len(groups) else []
        options = {} if is_regrouped_alike(record, self._masters, groups) else options
        by_position = dict(enumerate(copy.deepcopy(recorded))) | dict(options)
        for number, group in enumerate(groups):
            saved = by_position.get(number, {})
            skipped = {"params", "param_names", *(["step"] if saved.get("step") is None else [])}
            group.update({key: value for key, value in saved.items() if key not in skipped})

    def _record(self, state: FlatState | None, is_flat: bool) -> Record:
        masters, late = self._masters, {}
        parts = [part for part in masters.parts.values() if state and part.flat not in state.uncut]
        for part in masters.late_parts():
            late[part.layout.name] = {
                "shape": tuple(part.layout.shape),
                "start": part.layout.start,
                "master": part.of(masters.flats[part.flat]),
            }
        groups = self._optimizer.param_groups
        names = _names_by_group(masters, groups)
        return {
            "version": VERSION,
            "entries": _sharing_counts({part.layout.name: state.record(part) for part in parts if state}),
            "is_flat": is_flat,
            "elements": {  # of the flat tensors that DeepSpeed's part of the file lacks
                part.layout.name: {key: part.of(v) for key, v in state.state.get(masters.flats[part.flat], {}).items()}
                for part in parts
                if state and (not is_flat or part.flat >= masters.first_late)
            },
            "late": late,
            "options": [{k: v for k, v in group.items() if k not in per_param_keys(group)} for group in groups],
            "regrouped": None if names == self._first_names else names,
        }

    def _by_part(
        self, state: FlatState, loaded: Mapping[Any, Any], record: Record | None
    ) -> tuple[dict[Part, dict[str, Any]], dict[int, dict[str, Any]]]:
        """Each parameter's entries, and the state of the flat tensors that cannot be cut."""
        masters, states, uncut = self._masters, {}, {}
        recorded = record["entries"] if record else {}
        names = [part.layout.name for part in masters.parts.values()]
        if len(names) == len(recorded) and recorded.keys() != set(names):  # renamed, so by order as DeepSpeed goes
            recorded = dict(zip(names, recorded.values(), strict=True))
        for flat, master in enumerate(masters.flats):
            saved = loaded.get(master, {})
            shared = {key: IN_FLAT if state.fits_flat(key, v, master.shape) else v for key, v in saved.items()}
            for part in masters.parts_in(flat):
                if part.layout.name not in recorded and not state.can_cut(flat, saved, master.shape):
                    uncut[flat] = saved
                    continue
                entries = states[part] = dict(recorded.get(part.layout.name, shared))
                for key in [key for key, value in entries.items() if is_in_flat(value)]:
                    if record and part.layout.name in record["elements"]:
                        own = record["elements"][part.layout.name][key]
                    else:
                        own = part.of(saved[key].contiguous())
                    entries[key] = Elements(own.dtype, [(0, own)])
        return states, uncut


def _sharing_counts(entries: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Each tensor is a record of the file, which takes as long as a hundred kilobytes do. A load copies them apart."""
    first: dict[tuple[float, torch.dtype], torch.Tensor] = {}
    for entry in entries.values():
        if torch.is_tensor(step := entry.get("step")) and not step.ndim:
            entry["step"] = first.setdefault((step.item(), step.dtype), step)
    return entries


def check_version(record: Record | None) -> None:
    if record is not None and record["version"] != VERSION:
        raise UnsupportedError(f"The optimizer's state has version {record['version']}. Upgrade deepspeed_ext.")


def is_regrouped_alike(record: Record | None, masters: Masters, groups: list[dict[str, Any]]) -> bool:
    """Whether the groups had changed since `initialize`, to what they are here. Only the record has their options."""
    return record is not None and record.get("regrouped") == _names_by_group(masters, groups)


def _names_by_group(masters: Masters, groups: list[dict[str, Any]]) -> list[list[str]]:
    return [[masters.parts[p].layout.name for p in group["params"] if p in masters.parts] for group in groups]


def late_of(record: Record | None) -> dict[str, Any]:
    return record["late"] if record else {}


def is_in_flat(value: Any) -> bool:
    return isinstance(value, str) and value == IN_FLAT


def _is_own(late: dict[str, Any], part: Part) -> bool:
    own = tuple(part.layout.shape), part.layout.start, part.numel
    return (late["shape"], late["start"], len(late["master"])) == own
