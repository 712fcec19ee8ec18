"""Shards that other ranks may read alone, through the server's threads. Those never start a collective.

Note [Generations]
A write to served shards follows an exchange that all ranks attend, and ends with `publish` on each. So no rank is ahead
of a reader, and one that has published as often as the reader is not behind. Shards can be withdrawn at any time,
though. An answer therefore counts only if its generation was still the current one when the last byte had gone.

A rank that has read alone may merely be ahead of one that is to make the same read. It keeps its own part of what it
has read until the ranks meet again, even if it withdraws the rest.
"""

import itertools
import math
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from ..errors import DeepSpeedExtError, RankMismatchError
from .hosts import Hosts
from .server import Answer, Reply, Server
from .streams import Streams

_STAGING_BYTES = 1 << 23
Summarize = Callable[[Iterable[torch.Tensor]], Any]  # a tensor, from its pieces on the host


class _Generation(NamedTuple):
    """Each `publish` and `withdraw` starts a new one."""

    is_published: bool
    written: Any  # an event. The whole stream may be stuck behind a collective that awaits the reader.
    kept: dict[int, torch.Tensor]


class ServedShards:
    """One rank's parts of some tensors, by their numbers. They can be read from `publish` until `withdraw`."""

    def __init__(
        self, what: str, streams: Streams, look_up: Callable[[int], torch.Tensor | None], summarize: Summarize | None
    ) -> None:
        self.what, self._streams, self._look_up, self.summarize = what, streams, look_up, summarize
        self.number = -1
        self.on_publish: Callable[[], None] = lambda: None
        self.generation = _Generation(False, None, {})

    def publish(self) -> None:
        """After a write, on all ranks alike. See Note [Generations]."""
        written = self._streams.record() if self._streams.exist else None
        self.generation = _Generation(True, written, {})
        self.on_publish()

    def withdraw(self) -> None:
        if (last := self.generation).is_published:
            copies = {number: part.detach().to("cpu", copy=True) for number, part in last.kept.items()}
            self.generation = _Generation(False, None, copies)

    def keep(self, numbers: Iterable[int]) -> None:
        if (current := self.generation).is_published:
            current.kept.update({number: part for number in numbers if (part := self._look_up(number)) is not None})

    def part(self, generation: _Generation, number: int) -> torch.Tensor | None:
        live = self._look_up(number) if generation.is_published else None
        return generation.kept.get(number) if live is None else live


class ShardServer:
    """Owns the numbering of what is served, which all ranks must add in the same order, and the way off the device."""

    def __init__(self, hosts: Hosts, server: Server, on_publish: Callable[[], None]) -> None:
        self._hosts, self._server, self._on_publish = hosts, server, on_publish
        self._served: weakref.WeakValueDictionary[int, ServedShards] = weakref.WeakValueDictionary()
        self._numbers = itertools.count()
        self._keeping: set[ServedShards] = set()
        # Made beforehand, because allocating pinned memory waits for a device that may be stuck.
        self._staging: tuple[torch.Tensor, Any] | None = None
        self._staging_lock = threading.Lock()
        self.last_read = -math.inf
        server.handlers |= {"read": self._on_read, "summarize": self._on_summarize}

    def add(self, served: ServedShards, device: torch.device) -> None:
        served.number, served.on_publish = next(self._numbers), self._on_publish
        self._served[served.number] = served
        if device.type != "cpu" and self._staging is None and self._hosts.size > 1:
            with torch.inference_mode(False):
                buffer = torch.empty(_STAGING_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
            self._staging = buffer, torch.Stream(device)

    def has_any(self) -> bool:
        return bool(self._keeping) or any(served.generation.is_published for served in self._served.values())

    def drop_kept(self) -> None:
        """Once all ranks have passed the reads that this one made alone."""
        while self._keeping:
            self._keeping.pop().generation.kept.clear()

    # Reading

    def read(self, served: ServedShards, wanted: Mapping[int, list[int]]) -> Iterator[tuple[int, int, torch.Tensor]]:
        """`wanted` has the tensors' numbers by global rank. Yields each rank, number and part, on the host.

        A part may come again, and then the later one counts.
        """

        def parts(rank: int, reply: Reply) -> Iterator[tuple[int, int, torch.Tensor]]:
            while True:
                for number, (dtype, numel) in zip(wanted[rank], reply.value(), strict=True):
                    part = torch.empty(numel, dtype=getattr(torch, dtype), device="cpu")
                    reply.read_into(part.view(torch.uint8).numpy())
                    yield rank, number, part
                reply.read_into(memoryview(is_current := bytearray(1)))
                if is_current[0]:
                    return
                reply.ask_again()

        return self._ask_each("read", served, wanted, parts)

    def summaries(self, served: ServedShards, wanted: Mapping[int, list[int]]) -> Iterator[tuple[int, Any]]:
        """As `read`, but each rank sends only what `served.summarize` makes of its part. Yields numbers and those."""
        return self._ask_each("summarize", served, wanted, lambda r, reply: zip(wanted[r], reply.value(), strict=True))

    def keep(self, served: ServedShards, numbers: Iterable[int]) -> None:
        """This rank's parts of the tensors that it reads alone."""
        served.keep(numbers)
        self._keeping.add(served)

    def _ask_each(
        self,
        question: str,
        served: ServedShards,
        wanted: Mapping[int, list[int]],
        take: Callable[[int, Reply], Iterator[Any]],
    ) -> Iterator[Any]:
        members, replies, rank = {rank: self._hosts.ranks.index(rank) for rank in wanted}, {}, -1
        try:
            for rank, numbers in wanted.items():
                replies[rank] = self._server.send(members[rank], question, served.number, numbers)
            for rank, reply in replies.items():
                yield from take(rank, reply)
                reply.close()
        except OSError as error:
            raise self._hosts.lost_contact(f"read {served.what} alone", [members[rank]]) from error
        except DeepSpeedExtError as error:
            raise RankMismatchError(
                f"Rank {self._hosts.ranks[self._hosts.rank]} was reading {served.what} alone, but rank {rank} no "
                "longer has its part as it was. Read earlier, or make the same call on every rank."
            ) from error

    # Serving

    def _on_read(self, number: int, wanted: list[int]) -> Answer:
        served, generation, tensors = self._take(number, wanted)

        def buffers() -> Iterator[Any]:
            yield from (piece.view(torch.uint8).numpy() for tensor in tensors for piece in self._pieces(tensor))
            yield bytes([served.generation is generation])

        return Answer([(str(each.dtype).removeprefix("torch."), each.numel()) for each in tensors], buffers())

    def _on_summarize(self, number: int, wanted: list[int]) -> Answer:
        while True:
            served, generation, tensors = self._take(number, wanted)
            assert served.summarize is not None
            summaries = [served.summarize(self._pieces(tensor)) for tensor in tensors]
            if served.generation is generation:
                return Answer(summaries)

    def _take(self, number: int, wanted: list[int]) -> tuple[ServedShards, _Generation, list[torch.Tensor]]:
        self.last_read = time.monotonic()
        if self._staging is not None:  # a new thread is on device 0, where it would create a context
            torch.accelerator.set_device_index(self._staging[1].device_index)
        while (served := self._served.get(number)) is not None:
            generation = served.generation
            found = [part for each in wanted if (part := served.part(generation, each)) is not None]
            if len(found) == len(wanted):
                if generation.written is not None:
                    generation.written.synchronize()
                return served, generation, [part.detach().reshape(-1) for part in found]
            if served.generation is generation:
                break
        raise DeepSpeedExtError("withdrawn")

    def _pieces(self, tensor: torch.Tensor) -> Iterator[torch.Tensor]:
        if tensor.is_cpu or self._staging is None:
            yield tensor
            return
        buffer, stream = self._staging
        for piece in tensor.split(_STAGING_BYTES // tensor.element_size()):
            with self._staging_lock, stream:
                staged = buffer[: piece.nbytes].view(piece.dtype).copy_(piece, non_blocking=True)
                stream.synchronize()
                copy = torch.empty(staged.shape, dtype=staged.dtype, device="cpu").copy_(staged)
            yield copy
