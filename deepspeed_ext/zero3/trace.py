"""The order in which the last pass needed parameters, as a forecast for this one."""

import bisect
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..comm.ops import Op

_LONGEST = 1 << 17  # a program that only ever calls submodules never restarts the trace
_UPCOMING = 32


class Limits(NamedTuple):
    """In elements. The first three are DeepSpeed's `stage3_*` settings."""

    prefetch: int  # what each module adds to the look-ahead
    reuse_distance: int
    live: int
    look_ahead: int
    batch: int  # the most that one gather should carry


class Use(NamedTuple):
    op: Op
    params: list[Any]


class Trace:
    def __init__(self) -> None:
        self._seen: list[Use] = []
        self._expect([])
        self.on_track = False
        self._prefetched_to = 0

    def restart(self) -> None:
        """A pass that only stopped early, as an evaluation does, leaves the forecast as it was."""
        if self._seen and not self.on_track:
            self._expect(self._seen)
        self._seen, self._prefetched_to = [], 0
        self.on_track = bool(self._uses)

    def visit(self, use: Use) -> None:
        if len(self._seen) == _LONGEST:
            self.restart()
        position = len(self._seen)
        self._seen.append(use)
        if self.on_track:
            expected = self._uses[position] if position < len(self._uses) else None
            self.on_track = expected is not None and expected.op.digest == use.op.digest

    def to_prefetch(self, limits: Limits, room: int) -> Iterator[Any]:
        """Top the look-ahead up once a batch of it is free, so that gathers are few and large."""
        if not self.on_track:
            return
        position = len(self._seen)
        self._prefetched_to = max(self._prefetched_to, position)
        numel = min(limits.prefetch * position, limits.look_ahead)
        ahead, batch = self._distance(self._prefetched_to), min(numel / 2, limits.batch)
        if ahead > numel - batch or (room < batch and ahead > batch):
            return
        end = self._numel_before[self._prefetched_to] + room
        while self._prefetched_to < len(self._uses) and self._distance(self._prefetched_to) < numel:
            if self._numel_before[self._prefetched_to + 1] > end:
                return
            self._prefetched_to += 1
            yield from self._uses[self._prefetched_to - 1].params

    def upcoming(self) -> Iterator[Any]:
        """The parameters of the next few uses that the prefetching has not got to."""
        if self.on_track:
            for use in self._uses[self._prefetched_to : self._prefetched_to + _UPCOMING]:
                yield from use.params

    def is_needed_soon(self, param: Any, within: int) -> bool:
        """Within `within` elements of other parameters, or sooner than the prefetching has got to."""
        if not self.on_track:
            return False
        positions = self._positions.get(param.ds_id, ())
        following = bisect.bisect_left(positions, len(self._seen))
        if following == len(positions):
            return False
        return positions[following] < self._prefetched_to or self._distance(positions[following]) < within

    def _distance(self, position: int) -> int:
        return self._numel_before[position] - self._numel_before[len(self._seen)]

    def _expect(self, uses: list[Use]) -> None:
        self._uses = uses
        sizes = (sum(param.ds_numel for param in use.params) for use in uses)
        self._numel_before = list(itertools.accumulate(sizes, initial=0))
        self._positions: dict[int, list[int]] = {}
        for position, use in enumerate(uses):
            for param in use.params:
                self._positions.setdefault(param.ds_id, []).append(position)
