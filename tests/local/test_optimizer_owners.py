"""The assignment of parameters to ranks, at more ranks than a test can start."""

import collections
import random

import pytest
import torch

from deepspeed_ext.optim.owners import assign, rounds_of
from deepspeed_ext.reduction.layout import Placement, ShardLayout


class Ranks:
    rank = 0

    def __init__(self, size):
        self.size = size


def side_by_side(shapes, ranks):
    """As stages 1 and 2 lay them out."""
    group, shapes = Ranks(ranks), list(map(torch.Size, shapes))
    partition, offset, layouts = -(-sum(shape.numel() for shape in shapes) // ranks), 0, []
    for shape in shapes:
        layouts.append(ShardLayout(torch.empty(0), shape, group, torch.float32, Placement(0, offset, partition)))
        offset += shape.numel()
    return layouts


def owners_in(assignments):
    return [(layout, rank) for each in assignments for rank, layout in each.owned.items()]


@pytest.mark.parametrize("seed", range(40))
def test_every_rank_gets_its_share_of_each_kind(seed):
    draw = random.Random(seed)
    ranks, bucket = draw.choice([1, 2, 3, 8, 64]), draw.choice([1, 5000, 10**6])
    sides = [draw.randint(1, 200) for _ in range(4)]
    layouts = side_by_side([draw.choices(sides, k=draw.randint(0, 2)) for _ in range(draw.randint(1, 300))], ranks)
    kinds = {layout: draw.randrange(3) for layout in layouts}
    assignments = assign(layouts, kinds.get)
    assert collections.Counter(layout for layout, _ in owners_in(assignments)) == dict.fromkeys(layouts, 1)

    def assert_balanced(cost):
        loads = [
            sum(cost(layout) for layout, owner in owners_in(assignments) if owner == rank) for rank in range(ranks)
        ]
        assert max(loads) <= sum(loads) / ranks + max(map(cost, layouts))

    assert_balanced(lambda layout: layout.numel)
    for kind in range(3):
        assert_balanced(lambda layout, kind=kind: layout.numel**1.5 * (kinds[layout] == kind))
    rounds = rounds_of(assignments, bucket)
    assert [each for of_round in rounds for each in of_round] == assignments
    for of_round in rounds:
        for rank in range(ranks):
            sizes = [layout.numel for layout, owner in owners_in(of_round) if owner == rank]
            assert sum(sizes) <= bucket or len(sizes) == 1


def test_parameters_stay_where_they_lie_if_the_balance_allows():
    layouts = side_by_side([(64, 64), (64, 172), (64,)] * 16, 8)
    for layout, rank in owners_in(assign(layouts, lambda layout: len(layout.shape))):
        assert layout.range_of(rank) == (0, layout.numel)
