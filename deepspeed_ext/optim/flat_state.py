"""The optimizer's state where it steps each parameter's shard.

A tensor with a number for each element lies in a flat tensor beside the masters, which is what DeepSpeed swaps and
saves. Whatever else a parameter has, such as its step count, is its own, and is the same on all ranks. No view of a
flat tensor is kept, because swapping and offloading move them.
"""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from ..errors import ArgumentError, UnsupportedError
from ..ops.adam import moments_like
from ..reduction.bit_sets import set_bits
from ..reduction.layout import ShardLayout
from .masters import Masters, Part
from .nested import placed
from .state_view import Shard

IN_FLAT, _COUNTED = "\0in the flat tensor", object()  # in the place of a value
MOMENTS = ("exp_avg", "exp_avg_sq")
_SCALARS = ("mu_product", "eta", "mu")  # of NAdam and ASGD. Their shape does not tell, if the parameter is a scalar too


class Elements(NamedTuple):
    """A value with a number for each element, as stretches of this rank's part and where each begins."""

    dtype: torch.dtype
    pieces: list[Any]


class FlatState:
    """Owns the flat tensors of state, and each parameter's entries. With `counts`, the kernel steps it."""

    def __init__(self, masters: Masters, for_kernel: bool, counts_in_tensors: bool, is_quantized: bool) -> None:
        self._masters, self._counts_in_tensors, self._is_quantized = masters, counts_in_tensors, is_quantized
        self.state: dict[torch.Tensor, dict[str, Any]] = {}  # by master, as DeepSpeed's swapper looks it up
        self.uncut: set[int] = set()  # flat tensors with a checkpoint's state that cannot be told apart by parameter
        self.counts = torch.zeros(0, dtype=torch.float32, device="cpu") if for_kernel else None  # by layout
        self._entries: dict[int, dict[str, Any]] = {}
        self._shown_counts: dict[int, torch.Tensor] = {}
        self._started = 0  # the layouts whose entries the kernel has made

    @torch.inference_mode(False)
    def make_room(self, count: int) -> None:
        if self.counts is not None and count > len(self.counts):
            self.counts = torch.nn.functional.pad(self.counts, (0, count - len(self.counts)))
            for index, shown in self._shown_counts.items():
                shown.data = self.counts[index]

    # For the steps

    def begin(self, used: int) -> None:
        """Gives those that the kernel is about to step their entries."""
        new = set(set_bits(used & ~self._started))
        for part in (part for part in self._masters.parts.values() if part.layout.index in new) if new else ():
            self._entries.setdefault(part.layout.index, {}).update(step=_COUNTED, **dict.fromkeys(MOMENTS, IN_FLAT))
            if part.flat not in self._masters.on_disk:  # no batch comes to one in which this rank has only padding
                self.moments(part.flat)
        self._started |= used

    def moments(self, flat: int) -> list[torch.Tensor]:
        tensors = self.state.setdefault(master := self._masters.flats[flat], {})
        if MOMENTS[0] not in tensors:
            with torch.inference_mode(False):
                tensors.update(zip(MOMENTS, moments_like(master.data), strict=True))
        return [tensors[key] for key in MOMENTS]

    def lend(self, part: Part, shape: torch.Size) -> dict[str, Any]:
        """What the optimizer finds for a substitute of that shape. An empty part has one of a single element."""
        tensors, entry = self.state.get(self._masters.flats[part.flat], {}), self._entries.get(part.layout.index, {})

        def view(key: str) -> torch.Tensor:
            if not part.numel:
                return tensors[key].new_ones(shape)
            return part.of(tensors[key]) if len(shape) == 1 else part.of(tensors[key]).view(shape)

        return {key: view(key) if value is IN_FLAT else value for key, value in entry.items()}

    def take_back(self, part: Part, shape: torch.Size, lent: dict[str, Any], state: dict[str, Any]) -> None:
        """`state` is what the optimizer has made of `lent`."""
        before, entry = self._entries.get(part.layout.index, {}), dict(state)
        for key, value in state.items():
            if before.get(key) is IN_FLAT and value is lent[key]:
                entry[key] = IN_FLAT
            elif self._is_elementwise(key, value, shape):
                self._own(part, key, value.dtype).copy_(value.reshape(-1)[: part.numel])
                entry[key] = IN_FLAT
        self._entries[part.layout.index] = entry

    # For the program: see `state_view.States`

    def holder(self, part: Part) -> None:
        """Every rank knows every parameter's entries."""

    def describe(self, part: Part, path: str) -> dict[str, Any]:
        tensors, layout = self.state.get(self._masters.flats[part.flat], {}), part.layout
        described = dict(tensors) if part.flat in self.uncut else self._resolved(part)
        for key, value in described.items():
            if value is IN_FLAT:
                described[key] = Shard(layout.shape, tensors[key].dtype)
            elif isinstance(value, torch.Tensor) and value.ndim and not self._is_alone(part):
                described[key] = Shard(value.shape, value.dtype, is_readable=False)
        return described

    def layout_of(self, part: Part, shape: torch.Size) -> ShardLayout:
        return part.layout

    @contextlib.contextmanager
    def shard(
        self, part: Part, path: str, key: str, write: bool, dtype: torch.dtype | None = None
    ) -> Iterator[torch.Tensor]:
        with self._masters.in_memory(part.flat, write):
            yield part.of(self.state[self._masters.flats[part.flat]][key])

    def check(self, part: Part, key: str, value: Any) -> None:
        if not isinstance(value, torch.Tensor) or self._is_alone(part):
            return
        if part.flat in self.uncut or (self._is_quantized and value.ndim):
            raise UnsupportedError(
                f"The optimizer's state of {part.layout.name} has a form of its own on each rank, so it cannot be set. "
                'Use load_checkpoint(), or "optimizer_layout": "whole".'
            )
        if value.shape != part.layout.shape and (value.numel() > 1 or key in MOMENTS):
            raise ArgumentError(
                f"The optimizer's {key!r} of {part.layout.name} must have the shape {tuple(part.layout.shape)}, not "
                f"{tuple(value.shape)}."
            )

    @torch.no_grad()
    def put(self, part: Part, path: str, key: str, value: Any, group: dict[str, Any]) -> None:
        entry, master = self._entries.setdefault(part.layout.index, {}), self._masters.flats[part.flat]
        if self._is_elementwise(key, value, part.layout.shape):
            value = Elements(master.dtype, [(0, part.within(value))])
        if isinstance(value, Elements):
            with self._masters.in_memory(part.flat):
                if self._is_quantized:
                    own = entry[key] = master.new_zeros(max(part.numel, 1), dtype=value.dtype)
                else:
                    own, entry[key] = self._own(part, key, value.dtype), IN_FLAT
                for start, values in value.pieces:
                    own[start : start + len(values)].copy_(values)
        elif key == "step" and self.counts is not None:
            self.counts[part.layout.index], entry[key] = float(value), _COUNTED
        else:
            entry[key] = placed(key, value, master.device, group)

    def remove(self, part: Part, path: str, keys: Iterable[str]) -> None:
        index = part.layout.index
        if part.flat in self.uncut:
            self.check(part, "", torch.empty(0, device="cpu"))
        for key in keys:
            if (value := self._entries[index].pop(key)) is IN_FLAT:
                with self.shard(part, path, key, write=True) as own:
                    own.zero_()
            elif value is _COUNTED and self.counts is not None:
                if (shown := self._shown_counts.pop(index, None)) is not None:
                    shown.data = shown.clone()  # whoever holds it keeps the count
                self.counts[index] = 0
        self._started &= ~(1 << index)

    def tensors(self) -> Iterator[Any]:
        """All that holds memory."""
        yield from (*self.state.values(), *self._entries.values())

    # For checkpoints

    def record(self, part: Part) -> dict[str, Any]:
        """The entries, with `IN_FLAT` for what `flat_entries` has."""
        return {key: value.clone() if _is_count(key, value) else value for key, value in self._resolved(part).items()}

    def flat_entries(self, flat: int) -> dict[str, Any] | None:
        """The state that an optimizer of the whole flat tensor would have. None if there can be none."""
        tensors, parts = self.state.get(self._masters.flats[flat], {}), self._masters.parts_in(flat)
        if flat in self.uncut:
            return tensors
        records = list(map(self.record, parts))
        if any(_is_private(value) for each in records for value in each.values()) and not self._is_alone(parts[0]):
            return None
        latest = max(records, key=lambda each: (float(each.get("step", 0)), len(each)), default={})
        keys = {key: value for each in records for key, value in each.items()} | latest
        return {key: tensors[key] if value is IN_FLAT else value for key, value in keys.items()}

    @torch.no_grad()
    def load(
        self,
        states: Mapping[Part, Mapping[str, Any]],
        uncut: Mapping[int, dict[str, Any]],
        groups: Mapping[torch.Tensor, dict[str, Any]],
    ) -> None:
        """Replaces all. A value in `states` may be `Elements`."""
        masters = self._masters
        for flat, master in enumerate(masters.flats):
            parts = masters.parts_in(flat)
            with masters.in_memory(flat):
                if flat in self.uncut or flat in uncut:
                    self.uncut.discard(flat)
                    self.state.pop(master, None)
                for part in parts:
                    self.remove(part, "", list(self._entries.get(part.layout.index, ())))
                    for key, value in states.get(part, {}).items():
                        self.put(part, "", key, value, groups.get(part.layout.param, {}))
                if flat in uncut:
                    group = groups.get(parts[0].layout.param, {})
                    self.state[master] = {k: placed(k, v, master.device, group) for k, v in uncut[flat].items()}
                    self.uncut.add(flat)

    def can_cut(self, flat: int, state: Mapping[str, Any], shape: torch.Size) -> bool:
        """Of the state of an optimizer that has stepped the whole flat tensor, which had that shape."""
        is_plain = all(self.fits_flat(key, value, shape) or not _is_private(value) for key, value in state.items())
        return is_plain or self._is_alone(self._masters.parts_in(flat)[0])

    @staticmethod
    def fits_flat(key: str, value: Any, shape: torch.Size) -> bool:
        is_scalar = key == "step" or (key in _SCALARS and not shape)
        return type(value) is torch.Tensor and value.is_floating_point() and value.shape == shape and not is_scalar

    def _is_elementwise(self, key: str, value: Any, shape: torch.Size) -> bool:
        return not self._is_quantized and self.fits_flat(key, value, shape)

    def _is_alone(self, part: Part) -> bool:
        """Whether the flat tensor is this parameter, in its true shape."""
        master = self._masters.flats[part.flat]
        is_whole = part.layout.group.size == 1 and master.shape == part.layout.shape
        return is_whole and part.flat not in self._masters.on_disk and len(self._masters.parts_in(part.flat)) == 1

    def _own(self, part: Part, key: str, dtype: torch.dtype) -> torch.Tensor:
        master = self._masters.flats[part.flat]
        if self.counts is not None and key in MOMENTS:
            self.moments(part.flat)
        if key not in (tensors := self.state.setdefault(master, {})):
            with torch.inference_mode(False):
                tensors[key] = torch.zeros_like(master.data, dtype=dtype)
        return part.of(tensors[key])

    def _resolved(self, part: Part) -> dict[str, Any]:
        index, entry = part.layout.index, dict(self._entries.get(part.layout.index, ()))
        if entry.get("step") is _COUNTED and self.counts is not None:
            count = self._shown_counts.get(index)
            count = self._shown_counts[index] = self.counts[index] if count is None else count
            entry["step"] = count if self._counts_in_tensors else int(count)
        return entry


def _is_count(key: str, value: Any) -> bool:
    return key == "step" and isinstance(value, torch.Tensor)


def _is_private(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.numel() > 1
