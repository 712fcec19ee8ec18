"""Carries shards to the owners and back. They go straight between their places, with no buffer on the way."""

from collections.abc import Mapping, Sequence

import torch

from ..reduction.layout import ShardLayout
from .owners import Assignment

Tensors = Mapping[ShardLayout, torch.Tensor]


def gather(assignments: Sequence[Assignment], shards: Tensors) -> dict[ShardLayout, torch.Tensor]:
    """The whole tensors that this rank owns. They are new, so an optimizer may keep them."""
    wholes = {own: shards[own].new_empty(own.shape) for each in assignments if (own := each.own) is not None}
    for wait in [
        each.group.all_to_all(_shards_by_owner(each, shards), _cut(each, wholes, shards)) for each in assignments
    ]:
        wait()
    return wholes


def scatter(assignments: Sequence[Assignment], wholes: Tensors, shards: Tensors) -> None:
    for wait in [
        each.group.all_to_all(_cut(each, wholes, shards), _shards_by_owner(each, shards)) for each in assignments
    ]:
        wait()


def _shards_by_owner(assignment: Assignment, shards: Tensors) -> list[torch.Tensor]:
    nothing = _nothing(assignment, shards)
    return [
        shards[assignment.owned[rank]] if rank in assignment.owned else nothing for rank in range(assignment.group.size)
    ]


def _cut(assignment: Assignment, wholes: Tensors, shards: Tensors) -> list[torch.Tensor]:
    if (own := assignment.own) is None:
        return [_nothing(assignment, shards)] * assignment.group.size
    flat = wholes[own].view(-1)
    return [flat[slice(*own.range_of(rank))] for rank in range(assignment.group.size)]


def _nothing(assignment: Assignment, shards: Tensors) -> torch.Tensor:
    return shards[next(iter(assignment.owned.values()))].new_empty(0)
