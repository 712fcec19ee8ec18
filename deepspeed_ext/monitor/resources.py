"""Where a rank's time and memory go. Nothing here waits for the device."""

import collections
import resource
import time
from collections.abc import Callable, Sequence
from typing import Any

import psutil
import torch

from ..gradients.phase import Phase
from .records import MEMORY_KINDS, PHASES, PLACES

_MOST_MARKS = 64  # between two looks at whether the device has passed them
_FIRST_COUNTS, _COUNT_EVERY = 3, 50  # updates. A count visits every tensor, and after the first few it seldom changes.

Bytes = dict[str, dict[str, int]]


class Stopwatch:
    """Owns the seconds of each phase. A phase that begins inside another counts as the outer one.

    On an accelerator the marks are events, so the time is the device's, however far the host runs ahead.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._phase = device, "other"
        self._marks: collections.deque[tuple[str, Any]] = collections.deque()  # each with the phase that it begins
        self._seconds = dict.fromkeys(PHASES, 0.0)

    def begin(self, phase: str) -> None:
        if self._phase == "other":
            self._mark(phase)

    def end(self, phase: str) -> None:
        if self._phase == phase:
            self._mark("other")

    def follow_pass(self, phase: Phase | None) -> None:
        if phase is Phase.BACKWARD:
            self.begin("backward")
        elif phase is not Phase.REDUCING:
            self.end("backward")

    def lap(self) -> None:
        self._mark(self._phase)

    def take(self, updates: int) -> dict[str, float]:
        """Per update, up to the last mark that the device has passed. The rest goes into the next call's."""
        self._add_up()
        seconds, self._seconds = self._seconds, dict.fromkeys(PHASES, 0.0)
        return {phase: round(total / updates, 6) for phase, total in seconds.items()}

    def _mark(self, phase: str) -> None:
        if self._device.type == "cpu":
            mark: Any = time.perf_counter()
        else:
            (mark := torch.Event(self._device, enable_timing=True)).record()
        self._phase = phase
        self._marks.append((phase, mark))
        if len(self._marks) % _MOST_MARKS == 0:
            self._add_up()

    def _add_up(self) -> None:
        marks, on_cpu = self._marks, self._device.type == "cpu"
        while len(marks) > 1 and (on_cpu or (marks[0][1].query() and marks[1][1].query())):
            (phase, start), (_, stop) = marks.popleft(), marks[0]
            self._seconds[phase] += max(stop - start if on_cpu else start.elapsed_time(stop) / 1e3, 0)


class MemoryGauge:
    """Owns the last count of what the engine holds, and the most that a forward pass has left for backward."""

    def __init__(
        self, device: torch.device, count: Callable[[], Bytes], gathered: Callable[[], list[torch.Tensor]]
    ) -> None:
        self._device, self._count, self._gathered, self._process = device, count, gathered, psutil.Process()
        self._held: Bytes = {}
        self._counts = self._counted_at = self._activations = 0

    def in_use(self) -> int:
        """But for gathered weights, which stage 3 keeps for backward too."""
        on_cpu = self._device.type == "cpu"
        total = self._process.memory_info().rss if on_cpu else torch.accelerator.memory_allocated(self._device)
        return total - sum(whole.nbytes for whole in self._gathered())

    def note_forward(self, in_use_before: int) -> None:
        self._activations = max(self._activations, self.in_use() - in_use_before)

    def read(self, step: int) -> list[int]:
        """Before the update, for `by_place`. The peak is only read: the program may be watching it too."""
        if self._counts < _FIRST_COUNTS or abs(step - self._counted_at) >= _COUNT_EVERY:
            self._held, self._counts, self._counted_at = self._count(), self._counts + 1, step
        resident, on_cpu = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, self._device.type == "cpu"
        peak = resident if on_cpu else torch.accelerator.max_memory_allocated(self._device)
        figures = {
            "device": self._held["device"] | {"activations": self._activations, "peak": peak},
            "host": self._held["host"] | {"activations": 0, "peak": 0 if on_cpu else resident},
        }
        return [figures[place][kind] for place in PLACES for kind in MEMORY_KINDS]


def by_place(figures: Sequence[float]) -> Bytes:
    values = map(int, figures)
    return {place: {kind: next(values) for kind in MEMORY_KINDS} for place in PLACES}
