"""The order in which this rank's last passes needed parameters, as a forecast for this one."""

import bisect
import itertools
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from .zero_param import ZeroParam

_LONGEST = 1 << 17
_UPCOMING = 32


class Limits(NamedTuple):
    """In elements. The first three are DeepSpeed's `stage3_*` settings."""

    prefetch: int  # what each layer adds to the look-ahead
    reuse_distance: int
    live: int
    look_ahead: int
    batch: int  # the most that one gather should carry


class Use(NamedTuple):
    key: Hashable
    params: list[ZeroParam]


class Trace:
    """Owns the forecast and the place in it. It forecasts only what two passes in a row have used."""

    def __init__(self) -> None:
        self._seen: list[Use] = []
        self._earlier: set[Hashable] = set()  # the uses of the pass before
        self._cursor = self._prefetched_to = 0
        self._expect([])

    def restart(self) -> None:
        """A pass that only stopped early, as one without a backward does, leaves the forecast as it was."""
        seen, self._seen = self._seen, []
        if [use.key for use in seen] != self._keys[: len(seen)]:
            self._expect([use for use in seen if not self._earlier or use.key in self._earlier])
            self._earlier = {use.key for use in seen}
        elif len(seen) == len(self._keys):
            self._earlier = set(self._places)
        self._cursor = self._prefetched_to = 0

    def is_detour(self, key: Hashable) -> bool:
        return bool(self._keys) and key not in self._places

    def visit(self, use: Use) -> bool:
        """Returns whether the pass has jumped to another place in the forecast."""
        if len(self._seen) == _LONGEST:
            self.restart()
        self._seen.append(use)
        if (places := self._places.get(use.key)) is None:
            return False
        place = places[min(bisect.bisect_left(places, self._cursor), len(places) - 1)]
        has_jumped, self._cursor = place != self._cursor, place + 1
        self._prefetched_to = self._cursor if has_jumped else max(self._prefetched_to, self._cursor)
        return has_jumped

    def to_prefetch(self, limits: Limits, room: int) -> list[ZeroParam]:
        """Tops the look-ahead up once a batch of it is free, so that gathers are few and large."""
        numel = min(limits.prefetch * self._params_before[self._cursor], limits.look_ahead)
        ahead, batch = self._distance(self._prefetched_to), min(numel / 2, limits.batch)
        params: list[ZeroParam] = []
        if ahead > numel - batch or (room < batch and ahead > batch):
            return params
        while self._prefetched_to < len(self._uses) and self._distance(self._prefetched_to) < numel:
            missing = [each for each in self._uses[self._prefetched_to].params if each.is_missing]
            if (room := room - sum(each.numel for each in missing)) < 0:
                break
            self._prefetched_to += 1
            params += missing
        return params

    def upcoming(self) -> Iterator[ZeroParam]:
        """The parameters of the next few uses that the prefetching has not got to."""
        for use in self._uses[self._prefetched_to : self._prefetched_to + _UPCOMING]:
            yield from use.params

    def not_needed_soon(self, params: list[ZeroParam], within: int) -> list[ZeroParam]:
        """Soon is within `within` elements of other parameters, or before the place that the prefetching has got to."""
        cursor, positions = self._cursor, self._positions
        end = max(self._prefetched_to, bisect.bisect_left(self._numel_before, self._numel_before[cursor] + within))
        soon = range(cursor, end)
        return [
            each
            for each in params
            if not (at := positions.get(each)) or at[-1] < cursor or at[bisect.bisect_left(at, cursor)] not in soon
        ]

    def _distance(self, position: int) -> int:
        return self._numel_before[position] - self._numel_before[self._cursor]

    def _expect(self, uses: list[Use]) -> None:
        self._uses, self._keys = uses, [use.key for use in uses]
        sizes = (sum(param.numel for param in use.params) for use in uses)
        self._numel_before = list(itertools.accumulate(sizes, initial=0))
        self._params_before = list(itertools.accumulate((len(use.params) for use in uses), initial=0))
        self._places: dict[Hashable, list[int]] = {}
        self._positions: dict[ZeroParam, list[int]] = {}
        for position, use in enumerate(uses):
            self._places.setdefault(use.key, []).append(position)
            for param in use.params:
                self._positions.setdefault(param, []).append(position)
