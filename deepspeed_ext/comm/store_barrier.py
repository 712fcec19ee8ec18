"""Checks that every rank has come to a collective call of the user's.

It runs through the rendezvous store, not the process group: a collective that some ranks never join cannot be
withdrawn, while this barrier can fail and leave everything usable.
"""

import collections
import json
import time
from typing import Any

from ..errors import RankMismatchError
from ..log import logger
from . import presence
from .hosts import Hosts
from .ops import Vote

_PATIENCE = 0.5  # seconds between looks at whether an absent rank has gone on with training


class StoreBarrier:
    """Owns the numbering of the calls. The last rank to come reads all answers, and the others only its verdict."""

    def __init__(self, hosts: Hosts, own_presence: presence.Presence) -> None:
        self._hosts, self._presence = hosts, own_presence
        self._number = self._oldest_kept = 0

    def attend(self, call: str, answer: Any, timeout: float | None = None, votes: Vote = Vote.NONE) -> list[Any]:
        """Return every rank's JSON-like `answer`, or raise if some rank does not come."""
        hosts = self._hosts
        if hosts.size == 1:
            return [answer]
        while True:
            number, self._number = self._number, self._number + 1
            with self._presence.calling(number, votes):
                verdict = self._await_verdict(number, call, answer, timeout)
            if "usual" in verdict:
                self._oldest_kept = number
                return [verdict["others"].get(str(member), verdict["usual"]) for member in range(hosts.size)]
            if hosts.rank not in verdict["absent"]:
                raise RankMismatchError(
                    f"{call} must be called on every rank, but {hosts.listing(verdict['absent'])} {verdict['why']}. "
                    'Call it outside `if rank == 0:`. If ranks are only slow, raise "call_timeout" in the '
                    '"deepspeed_ext" config.'
                )
            # That was a call which others made and gave up on earlier.

    def _await_verdict(self, number: int, call: str, answer: Any, timeout: float | None) -> dict[str, Any]:
        store = self._hosts.store
        store.append(f"{number}/answers", f"{self._hosts.rank} {json.dumps(answer)}\n")
        if (arrival := store.add(f"{number}/count", 1)) < self._hosts.size:
            return self._poll(number, call, timeout, is_first=arrival == 1)
        answers = self._answers(number)
        ((usual, _),) = collections.Counter(answers.values()).most_common(1)
        others = {member: json.loads(text) for member, text in answers.items() if text != usual}
        verdict = self._decide(number, {"usual": json.loads(usual), "others": others})
        for old in range(self._oldest_kept, number) if "usual" in verdict else ():
            for key in ("answers", "count", "verdict"):
                store.delete_key(f"{old}/{key}")
        return verdict

    def _poll(self, number: int, call: str, timeout: float | None, is_first: bool) -> dict[str, Any]:
        """Polled, because the store's own wait fills the log when it times out. The first rank to come keeps watch."""
        hosts, limit = self._hosts, timeout or self._hosts.timeout.total_seconds()
        start = last_look = time.monotonic()
        while not hosts.store.check([f"{number}/verdict"]):
            now = time.monotonic()
            if (is_first or now - start > limit) and now - last_look > min(_PATIENCE, limit):
                absent = sorted(set(range(hosts.size)) - set(self._answers(number)))
                if absent and self._presence.has_gone_on(absent[0]):
                    return self._decide(number, {"absent": absent, "why": "went on with training instead"})
                if absent and now - start > limit:
                    return self._decide(number, {"absent": absent, "why": f"did not call it within {limit:g} s"})
                if absent and last_look - start <= presence.WARN_AFTER < now - start:
                    message = "deepspeed_ext: %s must be called on every rank, and has waited %g s for %s. It waits on."
                    logger.warning(message, call, presence.WARN_AFTER, hosts.listing(absent))
                last_look = now
            time.sleep(min(0.05, 2e-5 * hosts.size + (now - start) / 10))
        return dict(json.loads(hosts.store.get(f"{number}/verdict")))

    def _answers(self, number: int) -> dict[int, str]:
        lines = (line.split(" ", 1) for line in self._hosts.store.get(f"{number}/answers").decode().splitlines())
        return {int(member): text for member, text in lines}

    def _decide(self, number: int, verdict: dict[str, Any]) -> dict[str, Any]:
        """The first verdict stands, so a rank that arrives as others give up cannot split the group."""
        return dict(json.loads(self._hosts.store.compare_set(f"{number}/verdict", "", json.dumps(verdict))))
