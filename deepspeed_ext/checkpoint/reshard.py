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
from ..optim.masters import Masters, Part
from ..optim.nested import tensors_in
from ..zero3 import disk
from ..zero3.params import full_shape, has_partition
from .fit import check_shapes
from .saved import Saved, cut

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


class Weights:
    """What this rank keeps of each parameter: its master weights, and its partition or all of it."""

    def __init__(
        self, saved: Saved, params: dict[str, Any], masters: Masters, from_masters: bool, strict: bool
    ) -> None:
        self._saved, self._masters = saved, masters
        self._trained = saved.places if from_masters else {}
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
                    if pieces := self._of_masters.get(part, []):
                        master = part.of(flat) if flat.is_contiguous() else flat.detach()
                        master.copy_(_copy(pieces, master.new_empty(master.numel())).view(master.shape))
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
        return others | {name: place.shape for name, place in self._trained.items()}

    def _find(self, name: str, start: int, stop: int) -> list[Piece]:
        saved = self._saved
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

    def __init__(self, saved: Saved, masters: Masters) -> None:
        self._saved, self._masters = saved, masters
        own = {part.layout.name for part in masters.parts.values()}
        if others := sorted(own ^ {name for name, place in saved.places.items() if place.shape.numel()}):
            raise ArgumentError(
                f"the optimizer that saved trained other parameters: {listing(others)}. {WITHOUT_STATE}"
            )
        self._inner = saved.inner_state_dict(saved.rank)
        self._rest = {key: value for key, value in self._inner["state"].items() if not isinstance(key, int)}
        extras = {key: value for key, value in self._inner.items() if key not in ("state", "param_groups")}
        for key, value in (extras | self._rest).items():
            self._check_is_shared(key, value)
        flats = range(len(masters.flats))
        self._options, self._states = list(map(self._find_options, flats)), list(map(self._find_state, flats))

    def load(self, wrapper: Any) -> None:
        flats = self._masters.flats
        states = {n: self._build(n) for n, flat in enumerate(flats) if flat.numel() and self._states[n]}
        wrapper.load_flat_state(self._inner | {"state": states | self._rest}, self._options)
        for number, flat in enumerate(flats):  # one at a time, where they lie on NVMe
            with self._masters.in_memory(number):
                if number not in states and self._states[number]:
                    wrapper.optimizer.state[flat] = self._build(number)

    def _build(self, number: int) -> dict[str, Any]:
        size = self._masters.flats[number].numel()
        return {
            key: value.joined(size) if isinstance(value, _Elementwise) else copy.deepcopy(value)
            for key, value in self._states[number].items()
        }

    def _find_options(self, number: int) -> dict[str, Any]:
        sources = {self._saved.places[part.layout.name].flat for part in self._masters.parts_in(number)}
        groups = [group for group in self._inner["param_groups"] if sources.intersection(group["params"])]
        if len(groups) != 1:
            raise ArgumentError(f"the optimizer that saved had other parameter groups. {WITHOUT_STATE}")
        return copy.deepcopy(groups[0])

    def _find_state(self, number: int) -> dict[str, Any]:
        saved, parts = self._saved, self._masters.parts_in(number)
        model_flat = saved.places[parts[0].layout.name].flat
        state = {
            key: _Elementwise(value.dtype, []) if self._is_elementwise(key, value, model_flat) else value
            for key, value in saved.state(saved.rank, model_flat).items()
        }
        sources: dict[tuple[int, int], dict[str, Any]] = {}
        for part in parts:
            for start, rank, flat, within in saved.spans(part.layout.name, part.layout.start, part.layout.stop):
                if (rank, flat) not in sources:
                    sources[rank, flat] = saved.state(rank, flat)
                for key, value in state.items():
                    found: Any = sources[rank, flat].get(key)
                    if isinstance(value, _Elementwise) and self._is_elementwise(key, found, flat):
                        value.pieces.append(Piece(part.offset + start - part.layout.start, found[within]))
                    elif isinstance(value, _Elementwise) or bool(found != value):
                        raise _cannot_cut(key, "differs from slice to slice")
        return state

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


class _Elementwise(NamedTuple):
    dtype: torch.dtype
    pieces: list[Piece]

    def joined(self, size: int) -> torch.Tensor:
        return _copy(self.pieces, torch.zeros(size, dtype=self.dtype, device="cpu"))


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
        whole_format.load(wrapper.whole, self._own)


def load_loss_scale(saved: Saved, wrapper: Any) -> None:
    state = saved.optimizer(saved.rank)
    for key in _OF_THE_WRAPPER:
        if key in state and hasattr(wrapper, key):
            setattr(wrapper, key, state[key])
