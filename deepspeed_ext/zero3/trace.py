"""The order in which this rank's last passes needed parameters, as a forecast for this one."""

import bisect
import itertools
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from .param_set import ParamSet, ParamSets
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
    params: ParamSet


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
        for answers in (self._soon, self._ahead):
            if len(answers) > 4 * len(self._uses):
                answers.clear()

    def is_detour(self, key: Hashable) -> bool:
        return bool(self._keys) and key not in self._places

    def follow(self, key: Hashable, mask: int) -> bool:
        """Moves on, if this is the use that the forecast has next."""
        cursor = self._cursor
        if cursor == len(self._uses) or (use := self._uses[cursor]).key != key or use.params.mask != mask:
            return False
        self._seen.append(use)
        self._cursor = cursor + 1
        if self._prefetched_to == cursor:
            self._prefetched_to += 1
        return True

    def visit(self, use: Use) -> bool:
        """For any other use. Returns whether the pass has jumped to another place in the forecast."""
        if len(self._seen) >= _LONGEST:
            self.restart()
        self._seen.append(use)
        if (places := self._places.get(use.key)) is None:
            return False
        place = places[min(bisect.bisect_left(places, self._cursor), len(places) - 1)]
        has_jumped, self._cursor = place != self._cursor, place + 1
        self._prefetched_to = self._cursor if has_jumped else max(self._prefetched_to, self._cursor)
        return has_jumped

    def to_prefetch(self, limits: Limits, room: int, live: int, sets: ParamSets) -> int:
        """Tops the look-ahead up once a batch of it is free, so that gathers are few and large."""
        key = self._cursor, self._prefetched_to, room, live
        if (known := self._ahead.get(key)) is None:
            known = self._ahead[key] = self._look_ahead(limits, room, live, sets)
        chosen, self._prefetched_to = known
        return chosen

    def _look_ahead(self, limits: Limits, room: int, live: int, sets: ParamSets) -> tuple[int, int]:
        before, cursor, end = self._numel_before, self._cursor, self._prefetched_to
        numel = min(limits.prefetch * self._params_before[cursor], limits.look_ahead)
        ahead, batch, chosen = before[end] - before[cursor], min(numel / 2, limits.batch), 0
        if ahead > numel - batch or (room < batch and ahead > batch):
            return chosen, end
        while end < len(self._uses) and before[end] - before[cursor] < numel:
            missing = self._uses[end].params.mask & ~(live | chosen)
            if (room := room - sets.of(missing).numel) < 0:
                break
            end, chosen = end + 1, chosen | missing
        return chosen, end

    def upcoming(self) -> Iterator[ZeroParam]:
        """The parameters of the next few uses that the prefetching has not got to."""
        for use in self._uses[self._prefetched_to : self._prefetched_to + _UPCOMING]:
            yield from use.params.params

    def needed_soon(self, within: int) -> int:
        """Soon is within `within` elements of other parameters, or before the place that the prefetching has got to."""
        key = self._cursor, self._prefetched_to, within
        if (soon := self._soon.get(key)) is None:
            before = self._numel_before
            end = max(self._prefetched_to, bisect.bisect_left(before, before[self._cursor] + within))
            soon = self._soon[key] = self._union(self._cursor, min(end, len(self._uses)))
        return soon

    def _union(self, start: int, stop: int) -> int:
        tree, union = self._tree, 0
        start, stop = start + len(self._uses), stop + len(self._uses)
        while start < stop:
            union |= (tree[start] if start & 1 else 0) | (tree[stop - 1] if stop & 1 else 0)
            start, stop = start + 1 >> 1, stop >> 1
        return union

    def _expect(self, uses: list[Use]) -> None:
        self._uses, self._keys = uses, [use.key for use in uses]
        self._numel_before = list(itertools.accumulate((use.params.numel for use in uses), initial=0))
        self._params_before = list(itertools.accumulate((len(use.params.params) for use in uses), initial=0))
        self._places: dict[Hashable, list[int]] = {}
        for position, use in enumerate(uses):
            self._places.setdefault(use.key, []).append(position)
        self._soon: dict[tuple[int, int, int], int] = {}
        self._ahead: dict[tuple[int, ...], tuple[int, int]] = {}
        self._tree = tree = [0] * len(uses) + [use.params.mask for use in uses]  # a segment tree of unions
        for node in range(len(uses) - 1, 0, -1):
            tree[node] = tree[2 * node] | tree[2 * node + 1]
