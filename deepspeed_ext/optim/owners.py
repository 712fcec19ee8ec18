"""Which rank steps which parameter, and in what order.

Note [Owners]: parameters of one kind are sorted by size and assigned one to each rank at a time, the largest to the
rank that has least. Whatever an optimizer's state and time per parameter are, as long as they grow with its size,
ranks then differ within each kind by no more than its largest parameter. One such assignment is also what one
collective carries, and its parameters are of like size, so no rank waits long for another.
"""

import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

from ..comm.group import CommGroup
from ..reduction.layout import ShardLayout


class Assignment(NamedTuple):
    group: CommGroup
    owned: dict[int, ShardLayout]  # by the owner's rank in the group

    @property
    def own(self) -> ShardLayout | None:
        return self.owned.get(self.group.rank)


def assign(layouts: Sequence[ShardLayout], kind_of: Callable[[ShardLayout], Hashable]) -> list[Assignment]:
    assignments = []
    for in_group in _grouped(layouts, lambda layout: layout.group):
        group = in_group[0].group
        loads = [0] * group.size
        by_size = sorted(in_group, key=lambda layout: (layout.numel, layout.shape), reverse=True)
        for pile in _grouped(by_size, kind_of):
            made = []
            for start in range(0, len(pile), group.size):
                poorest_first = sorted(range(group.size), key=loads.__getitem__)
                made.append(Assignment(group, dict(zip(poorest_first, pile[start : start + group.size], strict=False))))
                for rank, layout in made[-1].owned.items():
                    loads[rank] += layout.numel
            _move_to_holders(made)
            assignments += made
    return assignments


def assign_to_first_rank(layouts: Sequence[ShardLayout]) -> list[Assignment]:
    return [Assignment(layout.group, {0: layout}) for layout in layouts]


def rounds_of(assignments: Sequence[Assignment], bucket_numel: int) -> list[list[Assignment]]:
    """In a round, no rank gets more than a bucket, or else one parameter."""
    rounds: list[list[Assignment]] = []
    room = 0
    for each in assignments:
        numel = max(layout.numel for layout in each.owned.values())
        if numel > room or each.group is not rounds[-1][0].group:
            rounds.append([])
            room = bucket_numel
        rounds[-1].append(each)
        room -= numel
    return rounds


def _move_to_holders(assignments: Sequence[Assignment]) -> None:
    """Parameters of one shape trade places, so that fewer have to travel."""
    seats = [(each.owned, rank) for each in assignments for rank in each.owned]
    for _, run in itertools.groupby(seats, lambda seat: seat[0][seat[1]].shape):
        free: dict[int, list[dict[int, ShardLayout]]] = {}
        layouts = []
        for owned, rank in list(run):
            free.setdefault(rank, []).append(owned)
            layouts.append(owned[rank])
        homeless = []
        for layout in layouts:
            holder = _holder_of(layout)
            if free.get(holder):
                free[holder].pop(0)[holder] = layout
            else:
                homeless.append(layout)
        left = [(owned, rank) for rank, places in free.items() for owned in places]
        for (owned, rank), layout in zip(left, homeless, strict=True):
            owned[rank] = layout


def _holder_of(layout: ShardLayout) -> int:
    """The rank that has the middle element."""
    return next(rank for rank in range(layout.group.size) if layout.range_of(rank)[1] > layout.numel // 2)


def _grouped(layouts: Iterable[ShardLayout], key: Callable[[ShardLayout], Hashable]) -> list[list[ShardLayout]]:
    groups: dict[Hashable, list[ShardLayout]] = {}
    for layout in layouts:
        groups.setdefault(key(layout), []).append(layout)
    return list(groups.values())
