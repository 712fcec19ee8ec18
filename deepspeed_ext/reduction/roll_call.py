"""Checks that every rank has come to a collective call of the user's.

It runs through the rendezvous store, not the process group: a collective that some ranks never join cannot be
withdrawn, while a roll call can fail and leave everything usable.
"""

import json
import time
from typing import Any

import torch.distributed as dist

from ..errors import RankMismatchError
from ..log import rank_listing
from .channel import Channel
from .hosts import group_store
from .timeouts import world_timeout

DEFAULT_TIMEOUT = 120.0
_PATIENCE = 0.5  # seconds between looks at whether an absent rank has gone on with training
_roll_calls: dict[tuple[object, ...], "RollCall"] = {}


class RollCall:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._store: Any = group_store(channel.ranks, "calls") if channel.size > 1 else None
        self._number = 0
        self._oldest_kept = 0
        self._meetings = 0
        self._should_post = True

    @staticmethod
    def of(channel: Channel) -> "RollCall":
        """One for all groups of the same ranks, so that any two calls can be told apart."""
        key = (dist.group.WORLD, *channel.ranks)
        if key not in _roll_calls:
            _roll_calls[key] = RollCall(channel)
        return _roll_calls[key]

    def user_code_follows(self) -> None:
        """Another rank may now make a call that this one skips, so it must hear of this rank's next meeting."""
        self._should_post = True

    def entering_meeting(self) -> None:
        self._meetings += 1
        if self._should_post:
            self._store.set(f"meetings/{self._channel.rank}", str(self._meetings))
            self._should_post = False

    def attend(self, call: str, answer: Any, timeout: float | None = None) -> list[Any]:
        """Return every rank's JSON-like `answer`, or raise if some rank does not come."""
        if self._channel.size == 1:
            return [answer]
        if timeout is None:
            timeout = min(DEFAULT_TIMEOUT, world_timeout().total_seconds() / 2)
        self.user_code_follows()
        while True:
            number, self._number = self._number, self._number + 1
            verdict = self._await_verdict(number, answer, timeout)
            if "answers" in verdict:
                return list(verdict["answers"])
            if self._channel.rank not in verdict["absent"]:
                absent = rank_listing([self._channel.ranks[rank] for rank in verdict["absent"]])
                raise RankMismatchError(
                    f"{call} must be called on every rank, but {absent} {verdict['why']}. Call it outside "
                    '`if rank == 0:`. If ranks are only slow, raise "call_timeout" in the "deepspeed_ext" config.'
                )
            # That was a call which others made and gave up on earlier.

    def _await_verdict(self, number: int, answer: Any, timeout: float) -> dict[str, Any]:
        store, size = self._store, self._channel.size
        store.append(f"{number}/answers", json.dumps([self._channel.rank, answer]) + "\n")
        if store.add(f"{number}/count", 1) == size:
            answers = self._answers(number)
            verdict = self._decide(number, {"answers": [answers[rank] for rank in range(size)]})
            if "answers" in verdict:
                self._delete_before(number)
        else:
            verdict = self._poll(number, timeout)
        if "answers" in verdict:
            self._oldest_kept = number
        return verdict

    def _poll(self, number: int, timeout: float) -> dict[str, Any]:
        # Polled, because the store's own wait fills the log when it times out.
        start = last_look = time.monotonic()
        while not self._store.check([f"{number}/verdict"]):
            now = time.monotonic()
            if now - last_look > min(_PATIENCE, timeout):
                last_look = now
                absent = sorted(set(range(self._channel.size)) - set(self._answers(number)))
                if absent and (why := self._reason_to_give_up(absent, now - start, timeout)):
                    return self._decide(number, {"absent": absent, "why": why})
            time.sleep(min(0.05, 2e-5 * self._channel.size + (now - start) / 10))
        return dict(json.loads(self._store.get(f"{number}/verdict")))

    def _reason_to_give_up(self, absent: list[int], waited: float, timeout: float) -> str | None:
        key = f"meetings/{absent[0]}"
        if self._store.check([key]) and int(self._store.get(key)) > self._meetings:
            return "went on with training instead"
        return f"did not call it within {timeout:g} s" if waited > timeout else None

    def _answers(self, number: int) -> dict[int, Any]:
        return dict(map(json.loads, self._store.get(f"{number}/answers").splitlines()))

    def _decide(self, number: int, verdict: dict[str, Any]) -> dict[str, Any]:
        """The first verdict stands, so a rank that arrives as others give up cannot split the group."""
        return dict(json.loads(self._store.compare_set(f"{number}/verdict", "", json.dumps(verdict))))

    def _delete_before(self, number: int) -> None:
        for old in range(self._oldest_kept, number):
            for key in ("answers", "count", "verdict"):
                self._store.delete_key(f"{old}/{key}")
