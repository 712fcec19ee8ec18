"""A small timing model of GPUs, on which records are replayed.

The host goes through the record in the CPU time that was measured, scaled so that the plain model takes a stated time.
A stream starts a piece of work once the host has come to it and the stream's earlier work is over. A collective starts
once all replayed ranks have come to it. Transfers share their link. Kernels on different streams do not slow each
other, and no machine is slower than another.
"""

import bisect
import collections
import dataclasses
import heapq
import itertools
import math
from collections.abc import Generator
from typing import NamedTuple

from simulated import Entry

from .counts import COMPUTE, HOST, PRODUCTS, with_phases
from .llama import SHRINK
from .record import RECORDED_UPDATES, Record


@dataclasses.dataclass(frozen=True)
class Machine:
    """Seconds, and bytes or operations per second, for one GPU and its share of the host."""

    plain_on_device: float = 0.322  # the forward and backward of the model alone, for 4,096 tokens
    plain_on_host: float = 0.1  # the same for the host's code
    device_memory: float = 3e12
    kernel_floor: float = 2e-6
    network: float = 350e9
    latency_at_8: float = 0.02e-3  # of a collective; linear in the number of GPUs
    latency_at_256: float = 0.55e-3
    pinned_copies: float = 25e9  # each way
    pageable_copies: float = 10e9
    host_memory: float = 40e9
    host_round_trip: float = 0.1e-3
    # These two follow from the first two.
    flops: float = math.inf
    host_time_factor: float = 1.0

    def calibrated(self, plain: Record) -> "Machine":
        kernels = [entry for entry in plain.entries if entry.kind == "kernel"]
        left = RECORDED_UPDATES * self.plain_on_device - sum(map(self.kernel_seconds, kernels))
        flops = sum(map(_operations, kernels)) / left
        return dataclasses.replace(self, flops=flops, host_time_factor=self.plain_on_host / plain.host_seconds())

    def kernel_seconds(self, entry: Entry) -> float:
        operations = _operations(entry)
        return self.kernel_floor + (operations / self.flops if operations else _bytes(entry) / self.device_memory)

    def latency(self, size: int) -> float:
        slope = (self.latency_at_256 - self.latency_at_8) / (256 - 8)
        return self.latency_at_8 + slope * (size - 8) if size > 1 else 0.0


def _bytes(entry: Entry) -> int:
    return entry.bytes * SHRINK**2


def _operations(entry: Entry) -> float:
    if entry.name in PRODUCTS:
        left, right = entry.details[-3:-1]
        return 2 * math.prod(left) * right[-1] * SHRINK**3
    if "flash_attention" in entry.name:  # causal
        query = entry.details[0]
        return (5 if "backward" in entry.name else 2) * math.prod(query) * query[-2] * SHRINK**3
    return 0


class Link:
    """Earlier transfers keep their time, and a new one gets the gaps."""

    def __init__(self) -> None:
        self._busy: list[tuple[float, float]] = []

    def carry(self, ready: float, seconds: float) -> float:
        first = last = bisect.bisect(self._busy, ready, key=lambda span: span[1])
        start, end = ready, ready + seconds
        while last < len(self._busy) and self._busy[last][0] <= end:
            begin, finish = self._busy[last]
            start, end, last = min(start, begin), end + finish - max(begin, ready), last + 1
        self._busy[first:last] = [(start, end)]
        return end


class Finish(NamedTuple):
    time: float
    cause: str


@dataclasses.dataclass
class Update:
    seconds: float = 0.0
    passes: float = 0.0  # from the first forward until all that the last backward started is over
    host: float = 0.0
    held_bytes: int = 0
    # The compute stream's time, by what it ran or waited for.
    spent: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)


class Rank:
    """Owns the clocks of one rank's host, streams and links."""

    def __init__(self, machine: Machine, record: Record) -> None:
        self.updates = [Update()]
        self._machine, self._record = machine, record
        self._host = [Finish(0.0, "")]  # what it did, up to each time
        self._streams: dict[int, Finish] = collections.defaultdict(lambda: Finish(0.0, ""))
        self._finished: dict[tuple[int, int], Finish] = {}
        self._links: dict[str, Link] = collections.defaultdict(Link)
        self._phase, self._update_start, self._last_send = "", 0.0, 0.0
        self._bytes, self._held = record.start_bytes, [(math.inf, 0)]

    def run(self) -> Generator[float, float, None]:
        """At each collective, yields when this rank is ready, and is sent when all are."""
        machine, host_ns = self._machine, 0
        for phase, entry in with_phases(self._record.entries):
            kind = entry.kind
            seconds = (entry.host_ns - host_ns) * 1e-9 * machine.host_time_factor
            self._host_until(self._now + seconds, "the host's code")
            self.updates[-1].host += seconds
            host_ns = entry.host_ns
            if kind == "phase":
                self._begin(phase)
            elif kind == "kernel":
                self._occupy(entry, self._ready(entry) + machine.kernel_seconds(entry), "kernels")
            elif kind in ("upload", "download"):
                self._copy(entry)
            elif kind == "collective":
                self._collective(entry, (yield self._ready(entry)))
            elif kind == "stream wait":
                self._stream_wait(entry)
            elif kind in ("allocate", "free"):
                self._account(entry)
            else:
                self._on_host(entry)

    @property
    def _now(self) -> float:
        return self._host[-1].time

    def _finish_of(self, stream: int, tick: int) -> Finish:
        return max(self._streams.values()) if stream == HOST else self._finished.get((stream, tick), Finish(0.0, ""))

    def _host_until(self, time: float, cause: str) -> None:
        if time > self._now:
            if self._host[-1].cause == cause:
                self._host.pop()
            self._host.append(Finish(time, cause))

    def _advance_compute(self, time: float, cause: str) -> None:
        self.updates[-1].spent[f"{self._phase}: {cause}"] += time - self._streams[COMPUTE].time
        self._streams[COMPUTE] = Finish(time, cause)

    def _starve_compute(self) -> None:
        """The compute stream has nothing to do until the host's present."""
        for time, cause in self._host[bisect.bisect(self._host, self._streams[COMPUTE].time, key=lambda f: f.time) :]:
            self._advance_compute(time, f"idle, {cause}")

    def _ready(self, entry: Entry) -> float:
        if entry.stream == COMPUTE:
            self._starve_compute()
        return max(self._now, self._streams[entry.stream].time)

    def _occupy(self, entry: Entry, end: float, cause: str) -> None:
        if entry.stream == COMPUTE:
            self._advance_compute(end, cause)
        self._streams[entry.stream] = self._finished[entry.stream, entry.tick] = Finish(end, cause)

    def _stream_wait(self, entry: Entry) -> None:
        ready, awaited = self._ready(entry), self._finish_of(*entry.details[0])
        if awaited.time <= ready:
            return self._occupy(entry, ready, self._streams[entry.stream].cause)
        cause = awaited.cause.removeprefix("idle, ")
        self._occupy(entry, awaited.time, f"idle, {cause}" if entry.stream == COMPUTE else cause)

    def _copy(self, entry: Entry) -> None:
        is_pinned = entry.details[0][0]
        speed = self._machine.pinned_copies if is_pinned else self._machine.pageable_copies
        end = self._links[entry.kind].carry(self._ready(entry), _bytes(entry) / speed) + self._machine.kernel_floor
        self._occupy(entry, end, f"{entry.kind}s")
        if not is_pinned and entry.kind == "upload":
            self._host_until(self._now + _bytes(entry) / speed, "a pageable upload")

    def _collective(self, entry: Entry, start: float) -> None:
        size = entry.details[0][0]
        others = 1 - 1 / size
        share = {"all_reduce": 2 * others, "reduce": size > 1, "broadcast": size > 1}.get(entry.name, others)
        seconds = share * _bytes(entry) / self._machine.network
        self._occupy(entry, self._links["network"].carry(start + self._machine.latency(size), seconds), entry.name)

    def _on_host(self, entry: Entry) -> None:
        if entry.kind == "host wait":
            time, cause = self._finish_of(entry.stream, entry.tick)
            self._host_until(time, f"the host waits for {cause.removeprefix('idle, ')}")
        elif entry.kind == "host kernel":
            self._host_until(self._now + _bytes(entry) / self._machine.host_memory, f"{entry.name} on the host")
        elif entry.kind == "host send":
            self._last_send = self._now
        else:  # the peers send when this rank does
            sent = self._last_send if entry.kind == "host receive" else self._now
            self._host_until(sent + self._machine.host_round_trip, "exchanges between hosts")

    def _account(self, entry: Entry) -> None:
        """A freed block counts until the streams that were recorded on it have come that far."""
        if entry.kind == "free":
            free_at = max((self._finish_of(*moment).time for moment in entry.details), default=0.0)
            return heapq.heappush(self._held, (free_at, entry.bytes))
        while self._held[0][0] <= self._now:
            self._bytes -= heapq.heappop(self._held)[1]
        self._bytes += entry.bytes
        self.updates[-1].held_bytes = max(self.updates[-1].held_bytes, self._bytes * SHRINK**2)

    def _begin(self, phase: str) -> None:
        self._starve_compute()
        update = self.updates[-1]
        if phase == "step":
            update.passes = max(self._streams.values()).time - self._update_start
        if phase == "end":
            update.seconds = self._streams[COMPUTE].time - self._update_start
            self._update_start = self._streams[COMPUTE].time
            self.updates.append(Update())
        self._phase = phase


def replay(machine: Machine, records: list[Record]) -> Update:
    """The first rank's fastest update. The first update is left out, as it began on an idle device."""
    ranks = [Rank(machine, record) for record in records]
    runs = [rank.run() for rank in ranks]
    readiness = [next(run, None) for run in runs]
    while None not in readiness:
        readiness = list(map(_resume, runs, itertools.repeat(max(readiness))))
    return min(ranks[0].updates[1:-1], key=lambda update: update.seconds)


def _resume(run: Generator[float, float, None], start: float) -> float | None:
    try:
        return run.send(start)
    except StopIteration:
        return None
