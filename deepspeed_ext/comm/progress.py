"""How far each rank has come, posted in the rendezvous store. A rank that waits can then tell why."""

import contextlib
import json
import threading
import time
import weakref
from collections.abc import Iterator
from typing import NamedTuple

from ..log import logger
from .hosts import Hosts

WARN_AFTER = 60.0  # seconds


class Position(NamedTuple):
    checks_passed: int = 0
    is_in_check: bool = False
    half_segments: int = 0  # of a schedule that is being replayed: a segment counts as it begins and as it ends

    def has_begun(self, segment: int) -> bool:
        return self.half_segments > 2 * segment

    def has_ended(self, segment: int) -> bool:
        return self.half_segments > 2 * segment + 1


class Progress:
    """Owns this rank's position. Posting it waits for no reply."""

    def __init__(self, hosts: Hosts) -> None:
        self._hosts = hosts
        self.position = Position()
        self._should_post = True
        self._waiting: tuple[float, object] | None = None
        if hosts.size > 1:
            threading.Thread(target=_watch, args=[weakref.ref(self)], name="deepspeed_ext stalls", daemon=True).start()

    def user_code_follows(self) -> None:
        """Another rank may now make a call that this one skips, so it must hear of this rank's next check."""
        self._should_post = True

    @contextlib.contextmanager
    def in_check(self, purpose: object) -> Iterator[None]:
        self.position = self.position._replace(is_in_check=True)
        if self._should_post:
            self._post()
        self._waiting = time.monotonic(), purpose
        try:
            yield
        finally:
            self._waiting, self.position = None, Position(self.position.checks_passed + 1)

    def begin_segment(self, segment: int) -> None:
        self._post_segment(2 * segment + 1)

    def end_segment(self, segment: int) -> None:
        self._post_segment(2 * segment + 2)

    def await_check(self, segment: int) -> dict[int, Position]:
        """Says that this rank has left the schedule in `segment`. Returns where those are that have posted in it."""
        if not self.position.is_in_check:
            self.position = self.position._replace(is_in_check=True)
            self._post_segment(2 * segment + 1)
        posted = enumerate(self._posted(list(range(self._hosts.size))))
        return {member: each for member, each in posted if each.checks_passed >= self.position.checks_passed}

    def is_ahead(self, member: int) -> bool:
        return self._posted([member])[0] > self.position

    def warn_if_stalled(self) -> None:
        if (waiting := self._waiting) is None or time.monotonic() - waiting[0] < WARN_AFTER:
            return
        self._waiting, posted = None, self._posted(list(range(self._hosts.size)))
        absent = [member for member, position in enumerate(posted) if position[:2] < self.position[:2]]
        if self._hosts.rank in absent:  # no rank has had a reason to post this check
            absent = []
        elif any(member not in absent for member in range(self._hosts.rank)):
            return  # the first of those that wait speaks for all
        logger.warning(
            "deepspeed_ext: rank %d is about to %s and has waited %g s for %s. If they are not just slow, the likely "
            "cause is that the ranks have unequal numbers of batches, and those have left the training loop.",
            self._hosts.ranks[self._hosts.rank],
            waiting[1],
            WARN_AFTER,
            self._hosts.listing(absent) if absent else "other ranks",
        )

    def _post_segment(self, half_segments: int) -> None:
        self.position = self.position._replace(half_segments=half_segments)
        self._post()
        self._should_post = True

    def _post(self) -> None:
        self._hosts.store.set(f"progress/{self._hosts.rank}", json.dumps(self.position))
        self._should_post = False

    def _posted(self, members: list[int]) -> list[Position]:
        store, keys = self._hosts.store, [f"progress/{member}" for member in members]
        if store.check(keys):
            return [Position(*json.loads(value)) for value in store.multi_get(keys)]
        return [Position(*json.loads(store.get(key))) if store.check([key]) else Position() for key in keys]


def _watch(reference: "weakref.ref[Progress]") -> None:
    """A thread, because a wait on gloo that times out closes the connection."""
    while (progress := reference()) is not None:
        with contextlib.suppress(RuntimeError):  # the store's host has gone, which the wait will report
            progress.warn_if_stalled()
        del progress
        time.sleep(1)
