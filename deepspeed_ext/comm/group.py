"""The collectives on one process group: plain sends on gloo, the backend's own elsewhere."""

import functools
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Concatenate, NamedTuple, ParamSpec, Protocol

import torch
import torch.distributed as dist

from .._torch import start_all_gather, start_reduce_scatter, stretch_of
from .foreign import OwnCollectives
from .hosts import Hosts
from .world import one_per_world

Wait = Callable[[], None]
P = ParamSpec("P")
Start = Callable[Concatenate["CommGroup", P], Wait]


class Message(NamedTuple):
    """A collective, by torch's name for it. `size` is the bytes that this rank puts in."""

    op: str
    size: int


class CollectiveLog(Protocol):
    def is_on(self) -> bool: ...
    def wants(self, message: Message) -> bool: ...
    def run(self, message: Message, caller: str, collective: Callable[[], None]) -> None:
        """`collective` starts it and waits, because the time until a later wait would say nothing of the link."""


def _collective(describe: Callable[..., Message]) -> Callable[[Start[P]], Start[P]]:
    """`describe` gets the same arguments."""

    def decorate(start: Start[P]) -> Start[P]:
        @functools.wraps(start)
        def counting(group: "CommGroup", /, *args: P.args, **kwargs: P.kwargs) -> Wait:
            if group.size == 1:
                return _waiter([])
            if (log := group.log) and log.is_on() and log.wants(message := describe(group, *args, **kwargs)):
                log.run(message, _caller(), lambda: start(group, *args, **kwargs)())
                wait = _waiter([])
            else:
                wait = start(group, *args, **kwargs)
            group.started += 1
            return wait

        return counting

    return decorate


def _caller() -> str:
    frame = sys._getframe()
    while frame.f_back and frame.f_globals is globals():
        frame = frame.f_back
    return f"{frame.f_globals['__name__']}.{frame.f_code.co_name}"


def _reduction(group: "CommGroup", flat: torch.Tensor, runs: Sequence["Run"] | None, *unused: object) -> Message:
    if runs is None:
        return Message("reduce_scatter_tensor", flat.nbytes)
    spread = "reduce_scatter" if group.uses_sends(flat) else "all_reduce"
    return Message(spread if len(runs) > 1 else "reduce", flat.nbytes)


def _gathering(group: "CommGroup", flat: torch.Tensor, runs: Sequence["Run"] | None, *unused: object) -> Message:
    if runs is None:
        return Message("all_gather_into_tensor", flat.nbytes // group.size)
    return Message("broadcast", flat.nbytes)


class Run(NamedTuple):
    """A stretch of a flat tensor and the rank, within the group, that owns it."""

    owner: int
    start: int
    stop: int


class CommGroup:
    """Starts all our collectives on one process group, and owns their count, which the ranks compare.

    They work in place on a flat tensor. Where `runs` is None, that is `size` equal rows and rank r owns row r. A caller
    that has this rank's row at hand passes it as `row`.
    """

    log: ClassVar[CollectiveLog | None] = None

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self._group = None if group is None else weakref.ref(group)
        self.ranks: list[int] = [dist.get_rank()] if group is None else dist.get_process_group_ranks(group)
        self.size = len(self.ranks)
        self.rank = self.ranks.index(dist.get_rank())
        self.hosts = Hosts.of(self.ranks)
        # gloo's tensor collectives take 3 to 4 times as long as its sends.
        self.prefers_sends = group is not None and "cpu:gloo" in dist.get_backend_config(group)
        self.started = 0
        self._start = (OwnCollectives() if group is None else OwnCollectives.on(group)).start

    @staticmethod
    def of(group: dist.ProcessGroup | None) -> "CommGroup":
        """With no group, it holds this rank alone."""
        return one_per_world((CommGroup, group and weakref.ref(group)), lambda: CommGroup(group))

    @property
    def group(self) -> dist.ProcessGroup | None:
        return None if self._group is None else self._group()

    def uses_sends(self, tensor: torch.Tensor) -> bool:
        return self.prefers_sends and tensor.is_cpu

    def count_collective(self) -> None:
        """One that DeepSpeed has started on our behalf."""
        self.started += 1

    @_collective(_reduction)
    def reduce(
        self,
        flat: torch.Tensor,
        runs: Sequence[Run] | None,
        scratch: Callable[[int], torch.Tensor],
        row: torch.Tensor | None = None,
    ) -> Wait:
        """Start summing each run into its owner's copy. `scratch(numel)` lends memory until the wait."""
        if self.uses_sends(flat):
            return self._reduce_by_sends(flat, runs or self._rows(flat), scratch)
        if runs is None:
            return self._start(start_reduce_scatter, self.group, self.own_row(flat) if row is None else row, flat).wait
        if len(runs) > 1:  # a `reduce` for each would pay a ring's latency each time
            return self._on_backend(functools.partial(dist.all_reduce, flat, dist.ReduceOp.SUM, async_op=True))
        return self._on_backend(lambda group: dist.reduce(flat, self.ranks[runs[0].owner], group=group, async_op=True))

    @_collective(_gathering)
    def all_gather(
        self,
        flat: torch.Tensor,
        runs: Sequence[Run] | None,
        only_to: int | None = None,
        row: torch.Tensor | None = None,
    ) -> Wait:
        """Start copying each run from its owner to the others, or at least to rank `only_to` of the group."""
        if self.uses_sends(flat):
            return self._gather_by_sends(flat, runs or self._rows(flat), only_to)
        if runs is None:
            return self._start(start_all_gather, self.group, flat, self.own_row(flat) if row is None else row).wait
        return self._on_backend(
            *[functools.partial(dist.broadcast, flat[a:b], self.ranks[owner], async_op=True) for owner, a, b in runs]
        )

    @_collective(lambda group, flat: Message("all_reduce", flat.nbytes))
    def all_reduce(self, flat: torch.Tensor) -> Wait:
        return self._on_backend(functools.partial(dist.all_reduce, flat, dist.ReduceOp.SUM, async_op=True))

    def all_to_all(self, send: list[torch.Tensor], receive: list[torch.Tensor]) -> Wait:
        """Start sending rank r `send[r]`, and filling `receive[r]` from it. They are 1-D, of one dtype and any size."""
        receive[self.rank].copy_(send[self.rank])
        return self._exchange(send, receive)

    def stack(self, tensor: torch.Tensor) -> torch.Tensor:
        """Every rank's `tensor`, along a new first dimension."""
        stacked = tensor.new_zeros(self.size, *tensor.shape)
        stacked[self.rank] = tensor
        self.all_gather(stacked.view(-1), None)()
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
        return stretch_of(flat, self.rank * length, length)

    def _on_backend(self, *starts: Callable[[Any], Any]) -> Wait:
        return _waiter([self._start(start, self.group) for start in starts])

    def _rows(self, flat: torch.Tensor) -> list[Run]:
        length = flat.numel() // self.size
        return [Run(rank, rank * length, (rank + 1) * length) for rank in range(self.size)]

    def _peers(self) -> list[int]:
        return [(self.rank + step) % self.size for step in range(1, self.size)]

    @_collective(lambda group, send, receive: Message("all_to_all", sum(part.nbytes for part in send)))
    def _exchange(self, send: list[torch.Tensor], receive: list[torch.Tensor]) -> Wait:
        if send[0].is_cpu:  # as offloaded tensors are, beside any backend
            hosts, tag = self.hosts, self.hosts.next_tag()
            works = [hosts.receive(receive[peer], peer, tag) for peer in self._peers() if receive[peer].numel()]
            return _waiter(works + [hosts.send(send[peer], peer, tag) for peer in self._peers() if send[peer].numel()])
        sent, received = ([part[:0] if r == self.rank else part for r, part in enumerate(x)] for x in (send, receive))
        sizes = [part.numel() for part in received]
        inbox = sent[0].new_empty(sum(sizes))
        work: Any = dist.all_to_all_single(inbox, torch.cat(sent), sizes, list(map(len, sent)), self.group, True)

        def wait() -> None:
            work.wait()
            for part, arrived in zip(received, inbox.split(sizes), strict=True):
                part.copy_(arrived)

        return wait

    def _reduce_by_sends(self, flat: torch.Tensor, runs: Sequence[Run], scratch: Callable[[int], torch.Tensor]) -> Wait:
        hosts, tag = self.hosts, self.hosts.next_tag()
        own = [flat[a:b] for owner, a, b in runs if owner == self.rank]
        sizes = [run.numel() for run in own]
        # One peer's share at a time, so that memory does not grow with the number of ranks.
        inboxes = scratch(sum(sizes)).split(sizes) if own else ()
        first, *later = self._peers()
        receives = [hosts.receive(inbox, first, tag) for inbox in inboxes]
        sends = [hosts.send(flat[a:b], owner, tag) for owner, a, b in runs if owner != self.rank]

        def wait() -> None:
            for next_peer in [*later, None]:
                for i, (run, inbox) in enumerate(zip(own, inboxes, strict=True)):
                    receives[i].wait()
                    run.add_(inbox)
                    if next_peer is not None:
                        receives[i] = hosts.receive(inbox, next_peer, tag)
            _waiter(sends)()

        return wait

    def _gather_by_sends(self, flat: torch.Tensor, runs: Sequence[Run], only_to: int | None) -> Wait:
        hosts, tag = self.hosts, self.hosts.next_tag()
        works = []
        if only_to in (None, self.rank):
            works += [hosts.receive(flat[a:b], owner, tag) for owner, a, b in runs if owner != self.rank]
        readers = [peer for peer in self._peers() if only_to in (None, peer)]
        works += [hosts.send(flat[a:b], peer, tag) for owner, a, b in runs if owner == self.rank for peer in readers]
        return _waiter(works)


def _waiter(works: list[Any]) -> Wait:
    def wait() -> None:
        while works:  # gloo blocks for good on a second wait
            works.pop(0).wait()

    return wait
