"""Our own links between the hosts of a set of ranks. Using them never waits for a device."""

import contextlib
import functools
import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from .. import _torch
from ..errors import DeepSpeedExtError
from ..log import rank_listing
from .address import own_address
from .world import one_per_world, when_world_ends, world_name, world_timeout

_THREADS = Path("/proc/self/task")
_UNION_TAG, _DATA_TAGS = 0, 1 << 20


class Hosts:
    """Owns a gloo group and a part of the rendezvous store, which all process groups of the same ranks share."""

    def __init__(self, ranks: tuple[int, ...]) -> None:
        self.ranks, self.size, self.rank = ranks, len(ranks), ranks.index(dist.get_rank())
        self.timeout = world_timeout()
        self._tags = 0
        self.awaited: int | None = None  # the peer that a union is waiting for
        when_world_ends(self._close)

    @staticmethod
    def of(ranks: list[int]) -> "Hosts":
        return one_per_world((Hosts, *ranks), lambda: Hosts(tuple(ranks)))

    @functools.cached_property
    def store(self) -> Any:
        members = hashlib.sha1(repr(self.ranks).encode()).hexdigest()
        store = dist.PrefixStore(f"deepspeed_ext/{world_name()}/{members}", _torch.default_store())
        return dist.PrefixStore(str(store.add(f"worlds/{self.rank}", 1)), store)

    @functools.cached_property
    def address(self) -> str:
        """At which the others reach this rank. All ranks must come to the first use."""
        is_alone = dist.get_backend() == "fake"
        return "127.0.0.1" if is_alone else own_address(dist.PrefixStore("address", self.store), self.size)

    @functools.cached_property
    def _gloo(self) -> Any:
        """The first use connects, so all ranks must come to it."""
        if dist.get_backend() == "fake":
            return dist.group.WORLD
        earlier_threads, store = set(_THREADS.glob("*")), dist.PrefixStore("gloo", self.store)
        # Beside a device's backend it carries only unions, for which a rank needs few of its peers.
        gloo: Any = dist.ProcessGroupGloo
        is_lazy = "cpu:gloo" not in dist.get_backend_config()
        try:
            device = gloo.create_device(hostname=self.address, lazy_init=is_lazy)
            group = _torch.gloo_group(store, self.rank, self.size, device, self.timeout)
        except RuntimeError as error:
            raise DeepSpeedExtError(
                "The ranks' hosts could not connect over gloo. Unless a rank has died, set GLOO_SOCKET_IFNAME to the "
                "network interface that connects them."
            ) from error
        for thread in set(_THREADS.glob("*")) - earlier_threads:
            _stop_preempting(thread)
        return group

    def next_tag(self) -> int:
        self._tags += 1
        return _UNION_TAG + 1 + self._tags % _DATA_TAGS

    def send(self, tensor: torch.Tensor, peer: int, tag: int) -> "_Transfer":
        return _Transfer(self, peer, lambda: self._gloo.send([tensor], peer, tag))

    def receive(self, tensor: torch.Tensor, peer: int, tag: int) -> "_Transfer":
        return _Transfer(self, peer, lambda: self._gloo.recv([tensor], peer, tag))

    @_torch.profiled("exchange")
    def union(self, bits: int, length: int, purpose: object) -> int:
        """Bitwise or of `length` bytes over all ranks, in log2(size) exchanges with ranks ever further away."""
        distance = 1
        while distance < self.size:
            outbox, inbox = bytearray(bits.to_bytes(length, "little")), bytearray(length)
            source, target = (self.rank - distance) % self.size, (self.rank + distance) % self.size
            gloo, self.awaited = self._gloo, source
            try:
                receive = gloo.recv([torch.frombuffer(inbox, dtype=torch.uint8)], source, _UNION_TAG)
                send = gloo.send([torch.frombuffer(outbox, dtype=torch.uint8)], target, _UNION_TAG)
                receive.wait(self.timeout)
                self.awaited = target  # a send ends only once its receive has begun
                send.wait(self.timeout)
            except RuntimeError as error:
                raise self.lost_contact(purpose, [source]) from error
            bits |= int.from_bytes(inbox, "little")
            distance *= 2
        self.awaited = None
        return bits

    def all_gather(self, own: bytes) -> list[bytes]:
        def gather(row: torch.Tensor) -> torch.Tensor:
            rows = row.repeat(self.size, 1)  # the peers of torch's fake backend leave theirs as they are
            self._gloo.allgather([list(rows)], [row]).wait(self.timeout)
            return rows

        try:
            sizes = gather(torch.tensor([len(own)], device="cpu")).flatten().tolist()
            rows = gather(torch.frombuffer(bytearray(own.ljust(max(sizes))), dtype=torch.uint8))
        except RuntimeError as error:
            raise self.lost_contact("compare notes", [r for r in range(self.size) if r != self.rank]) from error
        return [row[:size].numpy().tobytes() for row, size in zip(rows, sizes, strict=True)]

    def lost_contact(self, purpose: object, awaited: list[int]) -> DeepSpeedExtError:
        return DeepSpeedExtError(
            f"Rank {self.ranks[self.rank]} was about to {purpose} and lost contact while waiting for "
            f"{self.listing(awaited)}: some rank died, ran out of batches outside engine.join(), or stalled for more "
            f"than the {self.timeout.total_seconds():g} s of init_distributed's timeout."
        )

    def listing(self, members: list[int]) -> str:
        """By their global ranks."""
        return rank_listing([self.ranks[member] for member in members])

    def describe(self, values: list[str], phrase: Callable[[str, str], str]) -> str:
        """A `phrase(ranks, value)` for each distinct one of the ranks' values."""
        members: dict[str, list[int]] = {}
        for member, value in enumerate(values):
            members.setdefault(value, []).append(member)
        return "; ".join(phrase(self.listing(some), value) for value, some in members.items())

    def _close(self) -> None:
        """An engine that is still referenced must not keep the sockets, the threads and the store's port."""
        for name in ("store", "_gloo"):
            vars(self).pop(name, None)


class _Transfer:
    """In a replayed pass no exchange comes first, so this is where a rank finds that another has gone."""

    def __init__(self, hosts: Hosts, peer: int, start: Callable[[], Any]) -> None:
        self._hosts, self._peer = hosts, peer
        self._work = self._attempt(start)

    def wait(self) -> None:
        self._attempt(self._work.wait)

    def _attempt(self, call: Callable[[], Any]) -> Any:
        try:
            return call()
        except RuntimeError as error:
            raise self._hosts.lost_contact("finish a collective", [self._peer]) from error


def _stop_preempting(thread: Path) -> None:
    """gloo's socket thread spins on a lock that the sender holds. If it preempts the sender, a time slice is lost."""
    with contextlib.suppress(OSError):
        if (thread / "comm").read_text().startswith("gloo_tcp_loop"):
            os.sched_setscheduler(int(thread.name), os.SCHED_BATCH, os.sched_param(0))
