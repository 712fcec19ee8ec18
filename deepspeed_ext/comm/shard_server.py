"""Shards that other ranks may read alone, through the server's threads. Those never start a collective."""

import itertools
import math
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from ..errors import DeepSpeedExtError, RankMismatchError
from .hosts import Hosts
from .server import Answer, Reply, Server
from .streams import Streams

_STAGING_BYTES = 1 << 23
Summarize = Callable[[Iterable[torch.Tensor]], Any]  # a tensor, from its pieces on the host


class ServedShards:
    """One rank's parts of some tensors, by their numbers. They can be read from `publish` until `withdraw`."""

    def __init__(
        self, what: str, streams: Streams, look_up: Callable[[int], torch.Tensor | None], summarize: Summarize | None
    ) -> None:
        self.what, self._streams, self.look_up, self.summarize = what, streams, look_up, summarize
        self.number = -1
        self.is_published = False
        self.written: Any = None  # an event. The whole stream may be stuck behind a collective that awaits the reader.

    def publish(self) -> None:
        self.written, self.is_published = self._streams.record() if self._streams.exist else None, True

    def withdraw(self) -> None:
        self.is_published = False


class ShardServer:
    """Owns the numbering of what is served, which all ranks must add in the same order, and the way off the device."""

    def __init__(self, hosts: Hosts, server: Server) -> None:
        self._hosts, self._server = hosts, server
        self._served: weakref.WeakValueDictionary[int, ServedShards] = weakref.WeakValueDictionary()
        self._numbers = itertools.count()
        # Made beforehand, because allocating pinned memory waits for a device that may be stuck.
        self._staging: tuple[torch.Tensor, Any] | None = None
        self._staging_lock = threading.Lock()
        self.last_read = -math.inf
        server.handlers |= {"read": self._on_read, "summarize": self._on_summarize}

    def add(self, served: ServedShards, device: torch.device) -> None:
        served.number = next(self._numbers)
        self._served[served.number] = served
        if device.type != "cpu" and self._staging is None and self._hosts.size > 1:
            with torch.inference_mode(False):
                buffer = torch.empty(_STAGING_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
            self._staging = buffer, torch.Stream(device)

    def has_any(self) -> bool:
        return any(served.is_published for served in self._served.values())

    def read(self, served: ServedShards, wanted: Mapping[int, list[int]]) -> Iterator[tuple[int, int, torch.Tensor]]:
        """`wanted` has the tensors' numbers by global rank. Yields each rank, number and part, on the host."""

        def parts(rank: int, reply: Reply) -> Iterator[tuple[int, int, torch.Tensor]]:
            for number, (dtype, numel) in zip(wanted[rank], reply.value(), strict=True):
                part = torch.empty(numel, dtype=getattr(torch, dtype), device="cpu")
                reply.read_into(part.view(torch.uint8).numpy())
                yield rank, number, part

        return self._ask_each("read", served, wanted, parts)

    def summaries(self, served: ServedShards, wanted: Mapping[int, list[int]]) -> Iterator[tuple[int, Any]]:
        """As `read`, but each rank sends only what `served.summarize` makes of its part. Yields numbers and those."""
        return self._ask_each("summarize", served, wanted, lambda r, reply: zip(wanted[r], reply.value(), strict=True))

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

    def _on_read(self, number: int, wanted: list[int]) -> Answer:
        _, tensors = self._take(number, wanted)
        pieces = (piece.view(torch.uint8).numpy() for tensor in tensors for piece in self._pieces(tensor))
        return Answer([(str(each.dtype).removeprefix("torch."), each.numel()) for each in tensors], pieces)

    def _on_summarize(self, number: int, wanted: list[int]) -> Answer:
        served, tensors = self._take(number, wanted)
        assert served.summarize is not None
        return Answer([served.summarize(self._pieces(tensor)) for tensor in tensors])

    def _take(self, number: int, wanted: list[int]) -> tuple[ServedShards, list[torch.Tensor]]:
        self.last_read, served = time.monotonic(), self._served.get(number)
        found = [served.look_up(each) for each in wanted] if served and served.is_published else [None]
        if served is None or not served.is_published or any(tensor is None for tensor in found):
            raise DeepSpeedExtError("withdrawn")
        if served.written is not None:
            served.written.synchronize()
        return served, [tensor.detach().reshape(-1) for tensor in found if tensor is not None]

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
