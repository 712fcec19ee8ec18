"""The collectives of one pass through the model, recorded so that the next can run without checks.

Note [Schedules]
A check blocks the host, and a pass has hundreds of collectives. So once two passes have been alike, the first check
of the next one also settles that all ranks replay the rest. Every rank then starts exactly those collectives, whatever
its own path, so nothing can mix. A rank that leaves the schedule, or raises, starts the remaining ones with stand-ins
before it comes to a check. Ranks that left alike go on from there with checks; the others get the usual error.

A schedule has *segments*, such as forward and backward, between which the program's own code runs. That code may run
collectives too, so a rank that has left drains a later segment only once some other rank has begun it.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from .ops import Agreed, Op

_LONGEST = 1 << 17  # a program that only ever calls submodules never ends its pass
_MOST_POSITIONS, _LONGEST_PAUSE = 1024, 64


class Launcher(NamedTuple):
    """Turns what the ranks have agreed on into collectives, one for each item of the plan."""

    plan: Callable[[Agreed], Sequence[Any]]
    start: Callable[[Any], None]
    stand_in: Callable[[Any], None]  # the same collective, from a rank that has left the path or raised


class Entry(NamedTuple):
    op: Op
    segment: int
    owner: object = None
    agreed: Agreed | None = None
    launcher: Launcher | None = None


class Schedule(NamedTuple):
    digest: int
    entries: list[Entry]  # empty until it has settled


class Schedules:
    """Owns what one engine's earlier passes did, by their kind and by their position in the accumulation window."""

    def __init__(self) -> None:
        self._latest: dict[Hashable, Schedule] = {}
        self._pause = self._next_pause = 0  # passes without a forecast, because draining has wasted traffic

    def forecast(self, kind: Hashable, position: int) -> Schedule | None:
        if self._pause:
            self._pause -= 1
            return None
        schedule = self._latest.get((kind, position)) or self._latest.get((kind, None))
        return schedule if schedule and schedule.entries else None

    def learn(self, kind: Hashable, position: int, entries: list[Entry]) -> None:
        digest = hash(tuple((e.op.digest, e.segment, e.agreed.digest if e.agreed else 0) for e in entries))
        keys = [(kind, None), *[(kind, position)] * (position < _MOST_POSITIONS)]
        alike = [known for key in keys if (known := self._latest.get(key)) and known.digest == digest]
        schedule = max(alike, key=lambda known: len(known.entries), default=Schedule(digest, []))
        if alike and not _have_same_owners(schedule.entries, entries):
            schedule = Schedule(digest, entries)
        self._latest.update(dict.fromkeys(keys, schedule))

    def note_replay(self, was_wasteful: bool) -> None:
        if was_wasteful:
            self._pause, self._next_pause = self._next_pause, min(2 * self._next_pause + 1, _LONGEST_PAUSE)
        else:
            self._next_pause = max(self._next_pause - 1, 0)


class Pass:
    """Owns the record of the pass under way, and the forecast for as long as the pass has followed it."""

    def __init__(self, schedules: Schedules, kind: Hashable, position: int) -> None:
        self.schedules, self._kind, self._position = schedules, kind, position
        self.forecast = schedules.forecast(kind, position)
        self.entries: list[Entry] = []
        self.segment = 0

    def upcoming(self) -> Entry | None:
        has_more = self.forecast is not None and len(self.entries) < len(self.forecast.entries)
        return self.forecast.entries[len(self.entries)] if self.forecast and has_more else None

    def expected(self, op: Op, owner: object) -> Entry | None:
        """The forecast's next entry, if that is this one."""
        entry = self.upcoming()
        fits = entry and entry.op.digest == op.digest and entry.owner is owner and entry.segment == self.segment
        return entry if fits else None

    def add(self, entry: Entry) -> None:
        if self.expected(entry.op, entry.owner) is None:
            self.forecast = None
        if len(self.entries) < _LONGEST:
            self.entries.append(entry)

    def has_begun_segment(self) -> bool:
        return bool(self.entries) and self.entries[-1].segment == self.segment

    def finish(self) -> None:
        if 0 < len(self.entries) < _LONGEST:
            self.schedules.learn(self._kind, self._position, self.entries)


def _have_same_owners(first: list[Entry], second: list[Entry]) -> bool:
    return len(first) == len(second) and all(a.owner is b.owner for a, b in zip(first, second, strict=True))
