"""Tensors that travel in one flat tensor, and where each one's elements lie in it."""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence

import torch

from ..comm.group import Run
from .layout import ShardLayout


class Bucket:
    """Equal chunks lie rank by rank, in rows. Placed tensors lie whole, side by side, and `runs` has the owners."""

    def __init__(self, layouts: Sequence[ShardLayout]) -> None:
        first = layouts[0]
        self.group, self.replicated = first.group, first.replicated
        placed = first.placement is not None
        self.layouts = sorted(layouts, key=lambda layout: layout.placement or ()) if placed else list(layouts)
        self.mask = sum(layout.bit for layout in self.layouts)
        self.params = [layout.param for layout in self.layouts]
        self.rows = 1 if placed else self.group.size
        self.widths = [layout.numel if placed else layout.chunk for layout in self.layouts]
        *self.columns, self.row_length = itertools.accumulate(self.widths, initial=0)
        self.numel = self.rows * self.row_length
        self.runs = self._placed_runs() if placed else None
        # Where this rank's part of each tensor begins, and how much room it has there.
        if placed:
            spans = zip(self.columns, self.layouts, strict=True)
            self.own_spans = [(column + layout.start, layout.stop - layout.start) for column, layout in spans]
        else:
            row_start = self.group.rank * self.row_length
            self.own_spans = [(row_start + at, width) for at, width in zip(self.columns, self.widths, strict=True)]
        self.own_stretches = self._join_own_spans()

    @functools.cached_property
    def forms(self) -> tuple[list[tuple[int, ...]], list[tuple[int, ...]]]:
        """The shapes and the strides of the whole tensors."""
        shapes = [tuple(layout.shape) for layout in self.layouts]
        return shapes, [
            tuple(math.prod(max(n, 1) for n in each[dim + 1 :]) for dim in range(len(each))) for each in shapes
        ]

    def _placed_runs(self) -> list[Run]:
        runs: list[Run] = []
        for column, layout in zip(self.columns, self.layouts, strict=True):
            assert layout.placement is not None
            _, offset, size = layout.placement
            for owner in range(offset // size, (offset + layout.numel - 1) // size + 1):
                start, stop = layout.range_of(owner)
                begin = runs.pop().start if runs and runs[-1].owner == owner else column + start
                runs.append(Run(owner, begin, column + stop))
        return runs

    def _join_own_spans(self) -> list[tuple[int, int, list[ShardLayout]]]:
        stretches: list[tuple[int, int, list[ShardLayout]]] = []
        for layout, (start, room) in zip(self.layouts, self.own_spans, strict=True):
            if room:
                begin, _, layouts = stretches.pop() if stretches and stretches[-1][1] == start else (start, start, [])
                layouts.append(layout)
                stretches.append((begin, start + room, layouts))
        return stretches

    def own_parts(self, flat: torch.Tensor) -> list[torch.Tensor]:
        """Views of this rank's part of each tensor, without padding."""
        spans = zip(self.layouts, self.own_spans, strict=True)
        return [flat[start : start + layout.stop - layout.start] for layout, (start, _) in spans]

    def block(self, flat: torch.Tensor, position: int) -> torch.Tensor:
        """A view of one tensor's rows, with padding."""
        column = self.columns[position]
        return flat.view(self.rows, self.row_length)[:, column : column + self.widths[position]]


def fill_buckets(layouts: Iterable[ShardLayout], capacity: int) -> list[Bucket]:
    """Deal tensors, in order, into buckets of at most `capacity` elements, or of one larger tensor."""
    contents: list[list[ShardLayout]] = []
    filling: dict[object, tuple[list[ShardLayout], int]] = {}
    for layout in layouts:
        kind = (layout.group, layout.comm_dtype, layout.divisor, layout.placement is None)
        members, numel = filling.get(kind, ([], 0))
        if not members or numel + layout.numel > capacity:
            members, numel = [], 0
            contents.append(members)
        members.append(layout)
        filling[kind] = (members, numel + layout.numel)
    return [Bucket(members) for members in contents]
