"""Counts the collectives that are not ours: the program's, DeepSpeed's and those of other libraries."""

import weakref
from collections.abc import Callable, Collection
from typing import Any

import torch.distributed as dist

from .._torch import collectives_started, process_groups

_ours: "weakref.WeakKeyDictionary[Any, OwnCollectives]" = weakref.WeakKeyDictionary()
_members: "weakref.WeakKeyDictionary[Any, frozenset[int]]" = weakref.WeakKeyDictionary()  # also of destroyed groups


class ForeignCollectives:
    """Owns each group's count at the last point that all ranks are known to have passed together."""

    def __init__(self) -> None:
        self._base: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def rebase(self) -> None:
        self._base = weakref.WeakKeyDictionary({group: count or 0 for group, count in _counts().items()})

    def since_base(self, ranks: Collection[int]) -> tuple[int, int]:
        """On the groups that hold all of `ranks`, and on the other groups."""
        totals, base = [0, 0], self._base
        for group, count in _counts().items():
            totals[not _members[group].issuperset(ranks)] += (count or 0) - base.get(group, 0)
        return totals[0], totals[1]


class OwnCollectives:
    """Owns the count of the collectives that we have started on one group's backend."""

    def __init__(self) -> None:
        self.count = 0
        self.is_counted = True  # by the backend too. One that does not count raises, which is slow.

    @staticmethod
    def on(group: Any) -> "OwnCollectives":
        return _ours.get(group) or _ours.setdefault(group, OwnCollectives())

    def start(self, collective: Callable[..., Any], *args: Any) -> Any:
        """Counted first: a peer that asks meanwhile must not think this rank held up in one of the program's."""
        self.count += 1
        try:
            return collective(*args)
        except BaseException:
            self.count -= 1
            raise


def foreign_total() -> int | None:
    """None if some backend does not count."""
    counts = list(_counts().values())
    return None if None in counts else sum(filter(None, counts))


def _counts() -> dict[Any, int | None]:
    for group in process_groups():
        if group not in _members:
            _members[group] = frozenset(dist.get_process_group_ranks(group))
    return {each: _count(each) for reference in _members.keyrefs() if (each := reference()) is not None}


def _count(group: Any) -> int | None:
    own = OwnCollectives.on(group)
    count = collectives_started(group) if own.is_counted else None
    own.is_counted = count is not None or not own.count  # a backend may count only once it has started
    return count and count - own.count
