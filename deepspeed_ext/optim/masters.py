"""The master weights: the optimizer's own fp32 copy, of which each rank keeps a part."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from ..comm.group import CommGroup
from ..reduction.layout import Placement, ShardLayout


class Part(NamedTuple):
    """This rank's elements of one parameter. They lie in flat tensor number `flat`, from `offset` on."""

    layout: ShardLayout
    flat: int
    offset: int

    @classmethod
    def placed(cls, layout: ShardLayout) -> "Part":
        assert layout.placement is not None
        flat, offset, size = layout.placement
        return cls(layout, flat, min(max(offset + layout.start - layout.group.rank * size, 0), size))

    @property
    def numel(self) -> int:
        return self.layout.stop - self.layout.start

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        """A view of these elements in the flat tensor, or in an optimizer state of its shape."""
        flat = tensor.detach() if tensor.requires_grad else tensor
        return (flat if flat.ndim == 1 else flat.view(-1)).narrow(0, self.offset, self.numel)

    def within(self, whole: torch.Tensor) -> torch.Tensor:
        """These elements of a tensor that has the parameter's shape."""
        return whole.detach().reshape(-1)[self.layout.start : self.layout.stop]


class Masters:
    """Says where each parameter's master weights lie, and where the model has them. Here nothing is on disk."""

    def __init__(
        self, flats: Sequence[torch.Tensor] = (), parts: Iterable[Part] = (), buffers: Sequence[torch.Tensor] = ()
    ) -> None:
        """`buffers` has, for each flat tensor, the model's weights of all ranks, if the parameters are views of one."""
        self.flats, self.buffers = list(flats), dict(enumerate(buffers))
        self.parts: dict[torch.Tensor, Part] = {}
        self.on_disk: frozenset[int] = frozenset()
        self.are_loaded = False  # from a checkpoint, and the model's weights are yet to follow
        self.first_late = len(self.flats)  # later ones hold parameters that have joined the optimizer since
        self._parts_by_flat: list[list[Part]] = [[] for _ in flats]
        self._add_parts(parts)

    def add(self, flat: torch.Tensor, parts: Iterable[Part], buffer: torch.Tensor | None) -> None:
        if buffer is not None:
            self.buffers[len(self.flats)] = buffer
        self.flats.append(flat)
        self._parts_by_flat.append([])
        self._add_parts(parts)

    def parts_in(self, flat: int) -> list[Part]:
        return self._parts_by_flat[flat]

    def late_parts(self) -> list[Part]:
        return list(itertools.chain(*self._parts_by_flat[self.first_late :]))

    def shards(self) -> dict[ShardLayout, torch.Tensor]:
        return {part.layout: part.of(self.flats[part.flat]) for part in self.parts.values()}

    def in_memory(
        self, flat: int, write: bool = True, in_turn: bool = False
    ) -> contextlib.AbstractContextManager[object]:
        """A block in which a flat tensor and its state can be used. `in_turn`: all on disk are taken in order."""
        return contextlib.nullcontext()

    def weight_of(self, part: Part) -> tuple[torch.Tensor | None, int]:
        """The tensor in which the model has these elements, and where they begin. None if that is on disk."""
        return part.layout.param.data, part.layout.start

    def weights_of(self, params: list[torch.Tensor]) -> list[torch.Tensor]:
        """As `weight_of`, for many that are in memory and in no buffer."""
        return [param.data for param in params]

    def editing_weight(self, part: Part) -> contextlib.AbstractContextManager[torch.Tensor]:
        """Yields that tensor, wherever it is kept."""
        return contextlib.nullcontext(part.layout.param.data)

    def own_weights(self, part: Part) -> torch.Tensor:
        """The model's values of these elements, for reading."""
        return part.within(part.layout.param)

    def merged(self, part: Part) -> torch.Tensor:
        """The masters, but for what the program has written. Elements that round to the weight keep their digits."""
        master = part.of(self.flats[part.flat])
        weights = self.own_weights(part).to(master.device)
        if weights.shape != master.shape:  # it has been resized, or offloaded
            return master.clone()
        return torch.where(master.to(weights.dtype) == weights, master, weights.to(master.dtype))

    @torch.no_grad()
    def take_over(self, parts: Iterable[Part], earlier: dict[Part, torch.Tensor] | None = None) -> None:
        """Copies what the program has written, as the next update would. `earlier` gets the old values."""
        for flat, members in itertools.groupby(sorted(parts, key=lambda part: part.flat), lambda part: part.flat):
            with self.in_memory(flat):
                for part in members:
                    master, weights = part.of(self.flats[flat]), self.own_weights(part)
                    if torch.equal(master.to(weights.dtype), weights.to(master.device)):
                        continue
                    if earlier is not None and flat not in self.on_disk:
                        earlier[part] = master.to("cpu", copy=True)
                    master.copy_(self.merged(part))

    @contextlib.contextmanager
    def taken_over(self, for_good: bool) -> Iterator[None]:
        """Around a save or a load. The program may yet take its writes back, as after saving averaged weights."""
        earlier: dict[Part, torch.Tensor] = {}
        self.are_loaded = False
        self.take_over(self.parts.values(), None if for_good else earlier)
        try:
            yield
        finally:
            for part, values in () if self.are_loaded else earlier.items():
                part.of(self.flats[part.flat]).copy_(values)

    def _add_parts(self, parts: Iterable[Part]) -> None:
        for part in parts:
            self.parts[part.layout.param] = part
            self._parts_by_flat[part.flat].append(part)


def side_by_side(
    layouts: Sequence[ShardLayout],
    groups: Sequence[Sequence[torch.Tensor]],
    flats: Sequence[torch.Tensor],
    owners: CommGroup | None = None,
    first: int = 0,
) -> Iterator[Part]:
    """The parts of parameters that are laid end to end in each group, which is then cut evenly among `owners`."""
    layout_of = {layout.param: layout for layout in layouts}
    for number, (params, flat) in enumerate(zip(groups, flats, strict=True), first):
        offset = 0
        for layout in filter(None, map(layout_of.get, params)):
            placement = Placement(number, offset, flat.numel())
            yield Part.placed(dataclasses.replace(layout, placement=placement, group=owners or layout.group))
            offset += layout.numel
