"""The collectives of one pass through the model, recorded so that the next can run without exchanges.

Note [Schedules]
An exchange blocks the host, and a pass has a hundred collectives. So once two passes have been alike, the first
exchange of the next one also settles that all ranks replay the rest. Every rank then starts exactly those collectives,
whatever its own path, so nothing can mix. A rank that skips a module starts a dummy gather. One that needs something
else, or raises, starts dummies for all that remain before it comes to an exchange.

A pass is a forward, a backward, or a forward with the reducing backward that follows it. The program's own code runs
between those two, and may start collectives. So a rank owes the backward's only once it or another rank has begun it.
"""

import collections
import enum
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from .ops import Agreed, Op

_LONGEST = 1 << 17
_MOST_POSITIONS, _LONGEST_PAUSE = 1024, 64


class Launcher(NamedTuple):
    """Turns what the ranks have agreed on into collectives, one for each item of the plan."""

    plan: Callable[[Agreed], Sequence[Any]]
    start: Callable[[Any], None]  # also on a rank that is elsewhere in the program


class Part(enum.Enum):
    FORWARD = enum.auto()
    BETWEEN = enum.auto()
    BACKWARD = enum.auto()


class Entry(NamedTuple):
    """Without a launcher, it only marks a turn that the later entries depend on."""

    op: Op
    part: Part
    agreed: Agreed | None = None
    launcher: Launcher | None = None
    items: Sequence[Any] = ()  # its plan, which every replay keeps

    def planned(self) -> "Entry":
        return self._replace(items=self.launcher.plan(self.agreed)) if self.launcher and self.agreed else self

    @property
    def key(self) -> tuple[int, int, int]:
        return self.op.digest, self.part.value, self.agreed.members if self.agreed else 0


class Schedule(NamedTuple):
    digest: int
    entries: list[Entry]
    has_settled: bool


class Schedules:
    """Owns what one engine's earlier passes did, by their kind and by their position in the accumulation window."""

    def __init__(self) -> None:
        self._latest: dict[Hashable, Schedule] = {}
        self._pause = self._next_pause = 0  # passes without a forecast, because dummies have wasted traffic

    def forecast(self, kind: Hashable, position: int) -> Schedule | None:
        if self._pause:
            self._pause -= 1
            return None
        schedule = self._latest.get((kind, position)) or self._latest.get((kind, None))
        return schedule if schedule and schedule.has_settled else None

    def learn(self, kind: Hashable, position: int, entries: list[Entry]) -> None:
        keys = [(kind, None), *[(kind, position)] * (position < _MOST_POSITIONS)]
        known = (schedule for key in keys if (schedule := self._latest.get(key)))
        if alike := next((each for each in known if _are_alike(each.entries, entries)), None):
            schedule = alike._replace(has_settled=True)
        else:
            keyed = ((*entry.key[:2], entry.agreed.digest if entry.agreed else 0) for entry in entries)
            schedule = Schedule(hash(tuple(keyed)), entries, has_settled=False)
        self._latest.update(dict.fromkeys(keys, schedule))

    def note_replay(self, was_wasteful: bool) -> None:
        if was_wasteful:
            self._pause, self._next_pause = self._next_pause, min(2 * self._next_pause + 1, _LONGEST_PAUSE)
        else:
            self._next_pause = max(self._next_pause - 1, 0)


class Pass:
    """Owns the record of the pass under way, and the forecast for as long as the pass has followed it."""

    def __init__(self, schedules: Schedules, kind: Hashable, position: int, part: Part) -> None:
        self.schedules, self._kind, self._position, self.part = schedules, kind, position, part
        self.forecast = schedules.forecast(kind, position)
        self.entries: list[Entry] = []

    def upcoming(self) -> Entry | None:
        has_more = self.forecast is not None and len(self.entries) < len(self.forecast.entries)
        entry = self.forecast.entries[len(self.entries)] if self.forecast and has_more else None
        return entry if entry and entry.part is self.part else None

    def proposal(self) -> int:
        """The same on ranks that are at the same place in the same schedule."""
        return hash((self.forecast.digest, len(self.entries))) if self.forecast and self.upcoming() else 0

    def add(self, entry: Entry) -> None:
        if (expected := self.upcoming()) is not entry and (expected is None or expected.key != entry.key):
            self.forecast = None
        if len(self.entries) < _LONGEST:
            self.entries.append(entry)

    def finish(self) -> None:
        if any(entry.launcher for entry in self.entries) and len(self.entries) < _LONGEST:
            self.schedules.learn(self._kind, self._position, self.entries)


class Fit(enum.Enum):
    """How well a schedule has suited one rank."""

    EXACTLY = enum.auto()
    WITH_DUMMIES = enum.auto()
    NOT = enum.auto()  # it has needed an exchange on the way


class Replay:
    """Owns what is left of the schedule that the ranks have agreed on. It lasts until their next exchange."""

    def __init__(self, current: Pass) -> None:
        assert current.forecast is not None
        entries = current.forecast.entries[len(current.entries) :]
        self.of, self.fit = current, Fit.EXACTLY
        self.due = collections.deque(entry for entry in entries if entry.part is current.part)
        self.backward = entries[len(self.due) :]

    def begin_backward(self) -> None:
        self.due.extend(self.backward)
        self.backward = []


def _are_alike(first: list[Entry], second: list[Entry]) -> bool:
    return len(first) == len(second) and all(a is b or a.key == b.key for a, b in zip(first, second, strict=True))
