"""The master weights: the optimizer's own fp32 copy, of which each rank keeps a part."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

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
        return cls(layout, flat, max(offset + layout.start - layout.group.rank * size, 0))

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        """A view of these elements in the flat tensor, or in a gradient or optimizer state of its shape."""
        return tensor.detach().view(-1)[self.offset : self.offset + self.layout.stop - self.layout.start]


class Masters:
    """Says where each parameter's master weights lie. `in_memory(flat)` is a block in which they can be edited."""

    def __init__(
        self,
        flats: Sequence[torch.Tensor] = (),
        parts: Iterable[Part] = (),
        in_memory: Callable[[int], contextlib.AbstractContextManager[Any]] = lambda flat: contextlib.nullcontext(),
        on_disk: Iterable[int] = (),
    ) -> None:
        self.flats, self.in_memory, self.on_disk = flats, in_memory, frozenset(on_disk)
        self.parts = {part.layout.param: part for part in parts}
        self._parts_by_flat: list[list[Part]] = [[] for _ in flats]
        for part in self.parts.values():
            self._parts_by_flat[part.flat].append(part)

    def parts_in(self, flat: int) -> list[Part]:
        return self._parts_by_flat[flat]

    def shards(self, flats: Sequence[torch.Tensor]) -> dict[ShardLayout, torch.Tensor]:
        """Each parameter's elements in `flats`, which are laid out as the masters are."""
        return {part.layout: part.of(flats[part.flat]) for part in self.parts.values()}

    @torch.no_grad()
    def take_over(self, params: Iterable[torch.Tensor], written: Callable[[Part], torch.Tensor]) -> None:
        """Copies what the program has written. Elements that round to the written value keep their fp32 digits."""
        parts = sorted((self.parts[param] for param in params if param in self.parts), key=lambda part: part.flat)
        for flat, members in itertools.groupby(parts, lambda part: part.flat):
            with self.in_memory(flat):
                for part in members:
                    tensor = self.flats[flat]
                    master = part.of(tensor) if tensor.is_contiguous() else tensor.detach()  # then of one parameter
                    values = written(part).to(master.device).view(master.shape)
                    master.copy_(torch.where(master.to(values.dtype) == values, master, values))


def side_by_side(
    layouts: Sequence[ShardLayout],
    groups: Sequence[Sequence[torch.Tensor]],
    flats: Sequence[torch.Tensor],
    owners: CommGroup | None = None,
) -> Iterator[Part]:
    """The parts of parameters that are laid end to end in each group, which is then cut evenly among `owners`."""
    layout_of = {layout.param: layout for layout in layouts}
    for number, (params, flat) in enumerate(zip(groups, flats, strict=True)):
        offset = 0
        for layout in filter(None, map(layout_of.get, params)):
            placement = Placement(number, offset, flat.numel())
            yield Part.placed(dataclasses.replace(layout, placement=placement, group=owners or layout.group))
            offset += layout.numel
