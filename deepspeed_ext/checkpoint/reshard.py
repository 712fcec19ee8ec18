"""Loads weights and optimizer state by the parameters' names, however the ranks that saved had cut them.

Both classes first find all that they will copy, and refuse what does not fit. `load` then only copies.
"""

import copy
import math
from typing import Any, NamedTuple

import torch
from deepspeed.checkpoint import constants as keys

from ..comm.group import CommGroup
from ..errors import ArgumentError, UnsupportedError
from ..log import listing, warn
from ..optim import checkpoint as whole_format
from ..optim import flat_files
from ..optim.flat_state import IN_FLAT, Elements
from ..optim.masters import Masters, Part
from ..optim.nested import tensors_in
from ..zero3 import disk
from ..zero3.params import full_shape, has_partition
from .fit import check_shapes
from .saved import Saved, Span, cut

WITHOUT_STATE = "To load only the weights, pass load_optimizer_states=False"
_OF_THE_WRAPPER = ("loss_scaler", "dynamic_loss_scale", "overflow", "clip_grad")


class Piece(NamedTuple):
    """Mapped values, and where they go in a flat tensor."""

    start: int
    values: torch.Tensor


def _copy(pieces: list[Piece], target: torch.Tensor) -> torch.Tensor:
    for start, values in pieces:
        target[start : start + len(values)].copy_(values)
    return target


class _Late:
    """The parameters that had joined the optimizer after `initialize`. Each rank's record says what it has."""

    def __init__(self, saved: Saved, is_wanted: bool) -> None:
        self._saved = saved
        late = flat_files.late_of(record_of(saved, saved.rank)) if is_wanted and saved.has_zero_files else {}
        self.shapes = {name: torch.Size(each["shape"]) for name, each in late.items()}

    def pieces(self, name: str, start: int, stop: int, key: str | None) -> list[Piece]:
        """Of the master weights, or of a tensor of the state."""
        pieces = []
        for rank in range(self._saved.size):
            late = flat_files.late_of(record := record_of(self._saved, rank))[name]
            values, first = record["elements"][name][key] if record and key else late["master"], late["start"]
            if len(own := values[max(start - first, 0) : max(stop - first, 0)]):
                pieces.append(Piece(max(first - start, 0), own))
        return pieces


def record_of(saved: Saved, rank: int) -> flat_files.Record | None:
    flat_files.check_version(record := saved.optimizer(rank).get(flat_files.KEY))
    return record


class Weights:
    """What this rank keeps of each parameter: its master weights, and its partition or all of it."""

    def __init__(
        self, saved: Saved, params: dict[str, Any], masters: Masters, from_masters: bool, strict: bool
    ) -> None:
        self._saved, self._masters = saved, masters
        self._trained = saved.places if from_masters else {}
        self._late = _Late(saved, from_masters)
        self._of_model: dict[Any, list[Piece]] = {}
        self._of_masters: dict[Part, list[Piece]] = {}
        self._left_on_nvme: dict[str, None] = {}
        shapes = self._shapes()
        check_shapes(shapes, params, strict)
        for name, param in params.items():
            if name not in shapes or not (numel := full_shape(param).numel()):
                continue
            if has_partition(param):
                start = CommGroup.of(param.ds_process_group).rank * (chunk := param.ds_tensor.ds_numel)
                self._of_model[param] = self._find(name, start, min(start + chunk, numel))
            elif saved.is_partitioned:  # else the model's own `load_state_dict` finds it
                self._of_model[param] = self._find(name, 0, numel)
            if part := masters.parts.get(param):
                self._of_masters[part] = self._find(name, part.layout.start, part.layout.stop)
        for part in masters.late_parts():  # which may lie outside the model
            if part not in self._of_masters and self._late.shapes.get(part.layout.name) == part.layout.shape:
                self._of_masters[part] = self._find(part.layout.name, part.layout.start, part.layout.stop)

    @torch.no_grad()
    def load(self) -> None:
        for param, pieces in self._of_model.items():
            if has_partition(param):
                with disk.editing(param) as partition:
                    _copy(pieces, partition)
            elif pieces:
                param.data.copy_(_copy(pieces, param.new_empty(param.numel())).view(param.shape))
        for number, flat in enumerate(self._masters.flats):
            with self._masters.in_memory(number):
                for part in self._masters.parts_in(number):
                    _copy(self._of_masters.get(part, []), part.of(flat))
        self._masters.are_loaded = True
        if self._left_on_nvme:
            warn(
                f"the checkpoint lacks the frozen weights that lay on NVMe ({listing(list(self._left_on_nvme), 3)}), "
                "as those that DeepSpeed saves do. They keep their present values."
            )

    def _shapes(self) -> dict[str, torch.Size]:
        model = self._saved.model
        if self._saved.is_partitioned:
            others = {name: torch.Size(shape) for name, shape in (model.get(keys.FROZEN_PARAM_SHAPES) or {}).items()}
        else:
            others = {name: value.shape for name, value in (model["module"] or {}).items() if torch.is_tensor(value)}
        return others | self._late.shapes | {name: place.shape for name, place in self._trained.items()}

    def _find(self, name: str, start: int, stop: int) -> list[Piece]:
        saved = self._saved
        if name in self._late.shapes:
            return self._late.pieces(name, start, stop, None)
        if name in self._trained:
            spans = saved.spans(name, start, stop)
            return [Piece(each.start - start, saved.masters(each.rank, each.flat)[each.within]) for each in spans]
        if not saved.is_partitioned:
            return [Piece(0, saved.model["module"][name].detach().reshape(-1)[start:stop])]
        pieces, numel = [], math.prod(saved.model[keys.FROZEN_PARAM_SHAPES][name])
        for first, rank, within in cut(start, stop, -(-numel // saved.size)):
            if (chunk := saved.frozen(name, rank)) is None:
                self._left_on_nvme[name] = None
                return []
            pieces.append(Piece(first - start, chunk[within]))
        return pieces


class FlatState:
    """The state of an optimizer that sees flat slices. It can be cut anew if each tensor has a number an element."""

    def __init__(self, saved: Saved, masters: Masters, groups: list[dict[str, Any]]) -> None:
        self._saved, self._record, self._late = saved, record_of(saved, saved.rank), _Late(saved, True)
        parts = {part.layout.name: part for part in masters.parts.values()}
        trained = {name for name, place in saved.places.items() if place.shape.numel()} | self._late.shapes.keys()
        newer = {part.layout.name for part in masters.late_parts()} - trained  # which start afresh
        if others := sorted(parts.keys() - newer ^ trained):
            raise ArgumentError(
                f"the optimizer that saved trained other parameters: {listing(others)}. {WITHOUT_STATE}"
            )
        if self._record and not self._record["is_flat"]:
            raise _cannot_cut(next(iter(self._private_keys()), ""), "is quantized, or has another form of its own")
        inner = saved.inner_state_dict(saved.rank)
        self._inner = inner | {"state": {key: v for key, v in inner["state"].items() if not isinstance(key, int)}}
        extras = {key: value for key, value in inner.items() if key not in ("state", "param_groups")}
        for key, value in (extras | self._inner["state"]).items():
            self._check_is_shared(key, value)
        self._sources: dict[tuple[int, int], dict[str, Any]] = {}
        self._states = {parts[name]: self._find_state(parts[name]) for name in parts if name in trained}
        is_recorded = flat_files.is_regrouped_alike(self._record, masters, groups)
        self._options = {
            number: options
            for number, group in enumerate([] if is_recorded else groups)
            if (options := self._find_options([masters.parts[p] for p in group["params"] if p in masters.parts]))
        }

    def load(self, wrapper: Any) -> None:
        wrapper.load_by_parameter(self._states, self._inner, self._record, self._options)

    def _private_keys(self) -> list[str]:
        entries = self._record["entries"].values() if self._record else ()
        return [key for each in entries for key, value in each.items() if torch.is_tensor(value) and value.ndim]

    def _find_options(self, parts: list[Part]) -> dict[str, Any] | None:
        places = self._saved.places
        sources = {places[part.layout.name].flat for part in parts if part.layout.name in places}
        groups = [group for group in self._inner["param_groups"] if sources.intersection(group["params"])]
        if len(groups) > 1:
            raise ArgumentError(f"the optimizer that saved had other parameter groups. {WITHOUT_STATE}")
        return copy.deepcopy(groups[0]) if groups else None

    def _find_state(self, part: Part) -> dict[str, Any]:
        saved, (name, start, stop) = self._saved, (part.layout.name, part.layout.start, part.layout.stop)
        entries = self._record["entries"].get(name) if self._record else None
        if name in self._late.shapes:
            late = self._record["elements"][name] if self._record else {}
            return {
                key: Elements(late[key].dtype, self._late.pieces(name, start, stop, key))
                if flat_files.is_in_flat(value)
                else value
                for key, value in (entries or {}).items()
            }
        own = self._state_of(saved.rank, flat := saved.places[name].flat)
        shared = {key: IN_FLAT if self._is_elementwise(key, value, flat) else value for key, value in own.items()}
        state = {
            key: Elements(own[key].dtype, []) if flat_files.is_in_flat(value) else value
            for key, value in (shared if entries is None else entries).items()
        }
        for first, rank, flat, within in saved.spans(name, start, stop):
            for key, value in state.items():
                found: Any = self._state_of(rank, flat).get(key)
                if isinstance(value, Elements) and self._is_elementwise(key, found, flat):
                    value.pieces.append(Piece(first - start, found[within]))
                elif isinstance(value, Elements) or (entries is None and bool(found != value)):
                    raise _cannot_cut(key, "differs from slice to slice")
        return state

    def _state_of(self, rank: int, flat: int) -> dict[str, Any]:
        if (rank, flat) not in self._sources:
            self._sources[rank, flat] = self._saved.state(rank, flat)
        return self._sources[rank, flat]

    def _is_elementwise(self, key: str, value: Any, flat: int) -> bool:
        if not torch.is_tensor(value) or not value.dim():
            self._check_is_shared(key, value)
            return False
        if value.itemsize == 1 and value.dtype != torch.bool:
            raise _cannot_cut(key, "is quantized")
        if value.dim() > 1 or (len(value) != self._saved.flat_size(flat) and not self._saved.is_elastic):
            if value.numel() == 1:
                return False
            raise _cannot_cut(key, "does not have a number for each element")
        return True

    @staticmethod
    def _check_is_shared(key: str, value: Any) -> None:
        if any(tensor.numel() > 1 for _, tensor in tensors_in(value)):
            raise _cannot_cut(key, "holds tensors of its own form")


class UncutState:
    """The state of flat slices that has a form of its own, for an engine that cuts the parameters as it was cut."""

    def __init__(self, saved: Saved) -> None:
        self._inner, self._record = saved.inner_state_dict(saved.rank), record_of(saved, saved.rank)

    def load(self, wrapper: Any) -> None:
        wrapper.load_uncut(self._inner, self._record)


def flat_state(saved: Saved, masters: Masters, wrapper: Any) -> FlatState | UncutState:
    try:
        return FlatState(saved, masters, wrapper.param_groups)
    except UnsupportedError:
        parts = [part for part in masters.parts.values() if part.flat < masters.first_late]
        is_alike = not masters.on_disk and not saved.has_swap_files and wrapper.fits(saved.optimizer(saved.rank))
        if is_alike and all(_lies_alike(saved, part) for part in parts):
            return UncutState(saved)
        raise


def _lies_alike(saved: Saved, part: Part) -> bool:
    layout = part.layout
    own = Span(layout.start, layout.group.rank, part.flat, slice(part.offset, part.offset + part.numel))
    is_known = saved.size == layout.group.size and layout.name in saved.places
    return is_known and list(saved.spans(layout.name, layout.start, layout.stop)) == [own] * bool(part.numel)


def _cannot_cut(key: str, why: str) -> UnsupportedError:
    return UnsupportedError(
        f"the optimizer's state {key!r} {why}, so it cannot be cut anew for other ranks or another layout. Resume on "
        f"the ranks that saved. {WITHOUT_STATE}"
    )


class WholeState:
    """The state of an optimizer that gets whole parameters. It is saved by name, so it only changes its owner."""

    def __init__(self, saved: Saved, whole: Any) -> None:
        parts = [saved.optimizer(rank)[whole_format.KEY] for rank in range(saved.size)]
        self._own = whole_format.own_part(whole, parts)

    def load(self, wrapper: Any) -> None:
        wrapper._stage.sharded.load_whole_state(self._own)


def load_loss_scale(saved: Saved, wrapper: Any) -> None:
    state = saved.optimizer(saved.rank)
    for key in _OF_THE_WRAPPER:
        if key in state and hasattr(wrapper, key):
            setattr(wrapper, key, state[key])
    wrapper._stage.load_scale(state)
