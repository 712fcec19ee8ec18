"""The collectives on one process group: plain sends on gloo, the backend's own elsewhere."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, NamedTuple, ParamSpec

import torch
import torch.distributed as dist

from .hosts import connect_hosts

Wait = Callable[[], None]
P = ParamSpec("P")

MEETING_TAG = 0
_DATA_TAGS = 1 << 20


def _reduce_scatter(*args: Any, **kwargs: Any) -> Any:
    return getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)(*args, **kwargs)  # renamed in torch 2.13


def _all_gather(*args: Any, **kwargs: Any) -> Any:
    return getattr(dist, "all_gather_single", dist.all_gather_into_tensor)(*args, **kwargs)


def _counted(start: Callable[Concatenate["Channel", P], Wait]) -> Callable[Concatenate["Channel", P], Wait]:
    @functools.wraps(start)
    def counting(channel: "Channel", /, *args: P.args, **kwargs: P.kwargs) -> Wait:
        wait = start(channel, *args, **kwargs)
        channel.started += 1
        return wait

    return counting


class Run(NamedTuple):
    """A stretch of a flat tensor and the rank, within the group, that owns it."""

    owner: int
    start: int
    stop: int


class Channel:
    """Where `runs` is None, the flat tensor is `size` equal rows and rank r owns row r."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        """With no group, the channel holds this rank alone."""
        self.group = group
        self.ranks: list[int] = [dist.get_rank()] if group is None else dist.get_process_group_ranks(group)
        self.size = len(self.ranks)
        self.rank = self.ranks.index(dist.get_rank())
        # gloo's tensor collectives take 3 to 4 times as long as its sends.
        self.prefers_sends = group is not None and "cpu:gloo" in dist.get_backend_config(group)
        self.started = 0  # collectives

    @staticmethod
    @functools.cache
    def of(group: dist.ProcessGroup | None) -> "Channel":
        """One per group, because exchanges are told apart by their number."""
        return Channel(group)

    @functools.cached_property
    def hosts(self) -> dist.ProcessGroup:
        """The first use connects, so all ranks must come to it."""
        assert self.group is not None
        return connect_hosts(self.group)

    def uses_sends(self, tensor: torch.Tensor) -> bool:
        return self.prefers_sends and tensor.is_cpu

    @_counted
    def reduce(self, flat: torch.Tensor, runs: Sequence[Run] | None, scratch: Callable[[int], torch.Tensor]) -> Wait:
        """Start summing each run into its owner's copy. `scratch(numel)` lends memory until the wait."""
        if self.size == 1:
            return _waiter([])
        if self.uses_sends(flat):
            return self._reduce_by_sends(flat, runs or self._rows(flat), scratch)
        if runs is None:
            return _waiter([_reduce_scatter(self.own_row(flat), flat, group=self.group, async_op=True)])
        return _waiter(
            [dist.reduce(flat[a:b], self.ranks[owner], group=self.group, async_op=True) for owner, a, b in runs]
        )

    @_counted
    def share(self, flat: torch.Tensor, runs: Sequence[Run] | None, only_to: int | None = None) -> Wait:
        """Start copying each run from its owner to the others, or at least to rank `only_to` of the group."""
        if self.size == 1:
            return _waiter([])
        if self.uses_sends(flat):
            return self._share_by_sends(flat, runs or self._rows(flat), only_to)
        if runs is None:
            return _waiter([_all_gather(flat, self.own_row(flat), group=self.group, async_op=True)])
        return _waiter(
            [dist.broadcast(flat[a:b], self.ranks[owner], group=self.group, async_op=True) for owner, a, b in runs]
        )

    @_counted
    def all_reduce(self, flat: torch.Tensor) -> Wait:
        return _waiter([] if self.size == 1 else [dist.all_reduce(flat, group=self.group, async_op=True)])

    def stack(self, tensor: torch.Tensor) -> torch.Tensor:
        """Every rank's `tensor`, along a new first dimension."""
        stacked = tensor.new_zeros(self.size, *tensor.shape)
        stacked[self.rank] = tensor
        self.share(stacked.view(-1), None)()
        return stacked

    def total(self, tensor: torch.Tensor) -> torch.Tensor:
        """The sum over ranks of a small tensor, the same to the last bit on each."""
        if self.uses_sends(tensor):
            return self.stack(tensor).sum(0)
        summed = tensor.clone()
        self.all_reduce(summed)()
        return summed

    def own_row(self, flat: torch.Tensor) -> torch.Tensor:
        length = flat.numel() // self.size
        return flat[self.rank * length : (self.rank + 1) * length]

    def _rows(self, flat: torch.Tensor) -> list[Run]:
        length = flat.numel() // self.size
        return [Run(rank, rank * length, (rank + 1) * length) for rank in range(self.size)]

    def _peers(self) -> list[int]:
        return [(self.rank + step) % self.size for step in range(1, self.size)]

    def _next_tag(self) -> int:
        return MEETING_TAG + 1 + self.started % _DATA_TAGS

    def _send(self, tensor: torch.Tensor, peer: int, tag: int) -> Any:
        return dist.isend(tensor, group=self.hosts, group_dst=peer, tag=tag)

    def _receive(self, tensor: torch.Tensor, peer: int, tag: int) -> Any:
        return dist.irecv(tensor, group=self.hosts, group_src=peer, tag=tag)

    def _reduce_by_sends(self, flat: torch.Tensor, runs: Sequence[Run], scratch: Callable[[int], torch.Tensor]) -> Wait:
        tag = self._next_tag()
        own = [flat[a:b] for owner, a, b in runs if owner == self.rank]
        sizes = [run.numel() for run in own]
        # One peer's share at a time, so that memory does not grow with the number of ranks.
        inboxes = scratch(sum(sizes)).split(sizes) if own else ()
        first, *later = self._peers()
        receives = [self._receive(inbox, first, tag) for inbox in inboxes]
        sends = [self._send(flat[a:b], owner, tag) for owner, a, b in runs if owner != self.rank]

        def wait() -> None:
            for next_peer in [*later, None]:
                for i, (run, inbox) in enumerate(zip(own, inboxes, strict=True)):
                    receives[i].wait()
                    run.add_(inbox)
                    if next_peer is not None:
                        receives[i] = self._receive(inbox, next_peer, tag)
            _waiter(sends)()

        return wait

    def _share_by_sends(self, flat: torch.Tensor, runs: Sequence[Run], only_to: int | None) -> Wait:
        tag = self._next_tag()
        works = []
        if only_to in (None, self.rank):
            works += [self._receive(flat[a:b], owner, tag) for owner, a, b in runs if owner != self.rank]
        readers = [peer for peer in self._peers() if only_to in (None, peer)]
        works += [self._send(flat[a:b], peer, tag) for owner, a, b in runs if owner == self.rank for peer in readers]
        return _waiter(works)


def _waiter(works: list[Any]) -> Wait:
    def wait() -> None:
        while works:  # gloo blocks for good on a second wait
            works.pop(0).wait()

    return wait
