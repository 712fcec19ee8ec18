"""Carries shards to the owners and back. They go straight between their places, with no buffer on the way."""

from collections.abc import Mapping, Sequence

import torch

from ..reduction.layout import ShardLayout
from .owners import Hand

Tensors = Mapping[ShardLayout, torch.Tensor]


def gather(hands: Sequence[Hand], shards: Tensors) -> dict[ShardLayout, torch.Tensor]:
    """The whole tensors that this rank owns. They are new, so an optimizer may keep them."""
    wholes = {own: shards[own].new_empty(own.shape) for hand in hands if (own := hand.own) is not None}
    for wait in [hand.group.all_to_all(_shards_by_owner(hand, shards), _cut(hand, wholes, shards)) for hand in hands]:
        wait()
    return wholes


def scatter(hands: Sequence[Hand], wholes: Tensors, shards: Tensors) -> None:
    for wait in [hand.group.all_to_all(_cut(hand, wholes, shards), _shards_by_owner(hand, shards)) for hand in hands]:
        wait()


def _shards_by_owner(hand: Hand, shards: Tensors) -> list[torch.Tensor]:
    nothing = _nothing(hand, shards)
    return [shards[hand.owned[rank]] if rank in hand.owned else nothing for rank in range(hand.group.size)]


def _cut(hand: Hand, wholes: Tensors, shards: Tensors) -> list[torch.Tensor]:
    if (own := hand.own) is None:
        return [_nothing(hand, shards)] * hand.group.size
    flat = wholes[own].view(-1)
    return [flat[slice(*own.range_of(rank))] for rank in range(hand.group.size)]


def _nothing(hand: Hand, shards: Tensors) -> torch.Tensor:
    return shards[next(iter(hand.owned.values()))].new_empty(0)
