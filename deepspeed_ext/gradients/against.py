"""A probe's gradients, whole, for the dot products in backward.

Note [Against]
If they are sharded and exceed one batch of `grads.items`, they are gathered in backward, a batch at a time. A rank that
needs one names it in a check, and all ranks gather what any has named. A rank that is through attends until all are.
"""

import contextlib
from collections.abc import Callable, Iterator

import torch

from ..comm.ops import Kind, Op, Vote
from ..comm.rank_sync import RankSync
from ..reduction.layout import ShardLayout

_KEPT = 2  # batches: backward's order is only roughly the reverse of the parameters'

Gather = Callable[[list[ShardLayout]], dict[ShardLayout, torch.Tensor]]


class Against:
    """Owns the batches that are whole. All ranks of `rank_sync` must make one, and run as many backward passes."""

    def __init__(self, batches: list[dict[str, ShardLayout]], gather: Gather, rank_sync: RankSync | None) -> None:
        self._batches, self._gather = batches, gather
        self._rank_sync = rank_sync if len(batches) > 1 else None
        self._batch_of = {name: number for number, batch in enumerate(batches) for name in batch}
        self._whole: dict[int, dict[ShardLayout, torch.Tensor]] = {}
        if len(batches) == 1:
            self._fetch(0)

    def has(self, name: str) -> bool:
        return name in self._batch_of

    @contextlib.contextmanager
    def reading(self) -> Iterator[Callable[[str], torch.Tensor | None]]:
        """Around one backward pass."""
        yield self._get
        while self._rank_sync is not None and self._round(self._rank_sync, None):
            pass
        if len(self._batches) > 1:
            self._whole.clear()

    def _get(self, name: str) -> torch.Tensor | None:
        if (number := self._batch_of.get(name)) is None:
            return None
        if number not in self._whole:
            self._fetch(number) if self._rank_sync is None else self._round(self._rank_sync, number)
        return self._whole[number][self._batches[number][name]]

    def _round(self, rank_sync: RankSync, wanted: int | None) -> bool:
        """See Note [Against]. Returns whether some rank is still in backward."""
        vote, members = (Vote.NONE, 0) if wanted is None else (Vote.MID_PASS, 1 << wanted)
        agreed = rank_sync.check(Op(Kind.GATHER_AGAINST), vote, members, len(self._batches))
        for number in range(agreed.members.bit_length()):
            if number == wanted:
                self._fetch(number)
            elif agreed.members >> number & 1:
                self._gather(list(self._batches[number].values()))
        return Vote.MID_PASS in agreed.votes

    def _fetch(self, number: int) -> None:
        if len(self._whole) == _KEPT:
            del self._whole[next(iter(self._whole))]
        self._whole[number] = self._gather(list(self._batches[number].values()))
