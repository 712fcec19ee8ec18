"""Meetings: how ranks make sure that they are about to do the same thing.

Note [Meetings]
A collective that ranks enter with different contents mixes their data, hangs or aborts. So each of ours follows a
meeting, in which the hosts exchange a ticket of one fixed size. Whatever the ranks were about to do, the tickets
fit, and all ranks learn alike whether they differ. A meeting never waits for a device.
"""

import functools
import hashlib
import itertools
import json
from collections.abc import Callable
from typing import Any

import torch

from ..errors import DeepSpeedExtError, RankMismatchError
from ..log import rank_listing
from .channel import MEETING_TAG, Channel
from .roll_call import RollCall
from .timeouts import world_timeout

_WORD = 64
_WORD_MASK = (1 << _WORD) - 1
_TICKET_BYTES = 5 * _WORD // 8
_LONGEST_TRAIL = 4096


class Agreement:
    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.roll_call = RollCall.of(channel)
        self.mismatches = 0
        self._timeout = world_timeout()
        self._hosts = channel.hosts if channel.size > 1 else None
        self._trail: list[str] = []
        self._advice = ""

    @staticmethod
    @functools.cache
    def of(channel: Channel) -> "Agreement":
        return Agreement(channel)

    def note(self, action: str, advice: str) -> None:
        """Record something that all ranks must do alike, to be compared at the next meeting."""
        self._trail.append(action)
        self._advice = advice
        if len(self._trail) == _LONGEST_TRAIL:
            self.meet("go on")

    def meet(self, action: str, flags: int = 0, members: int = 0, most_members: int = 0) -> tuple[int, int]:
        """Raise unless all ranks are about to do `action`. Return the unions of their two bit sets."""
        trail, self._trail = self._trail, []
        if self._hosts is None:
            return flags, members
        self.roll_call.entering_meeting()
        member_bytes = (most_members + 7) // 8
        plan = _fingerprint("\n".join([*trail, action, str(self.channel.started)]).encode())
        roster = _fingerprint(members.to_bytes(member_bytes, "little"))
        ticket = self._union(plan | roster << 2 * _WORD | flags << 4 * _WORD, _TICKET_BYTES, action)
        if _differs(ticket):
            self.mismatches += 1
            self._check_in_step()
            raise RankMismatchError(self._describe(self.collect([*trail, action])))
        if _differs(ticket >> 2 * _WORD):
            members = self._union(members, member_bytes, action)
        return ticket >> 4 * _WORD, members

    def insist(self, action: str) -> None:
        """Meet until all ranks have come to `action`. Those at something else get an error and may follow."""
        while True:
            self._trail.clear()
            try:
                self.meet(action)
            except RankMismatchError:
                continue
            return

    def collect(self, value: Any) -> list[Any]:
        """Every rank's JSON-like `value`. Only for ranks that know that all have come."""
        if self._hosts is None:
            return [value]
        size, rank, own = self.channel.size, self.channel.rank, json.dumps(value).encode()
        packed = self._union(len(own) << _WORD * rank, _WORD // 8 * size, "compare notes")
        starts = [0, *itertools.accumulate(packed >> _WORD * i & _WORD_MASK for i in range(size))]
        joined = self._union(int.from_bytes(own, "little") << 8 * starts[rank], starts[-1], "compare notes")
        text = joined.to_bytes(starts[-1], "little")
        # Only the peers of torch's fake backend say nothing.
        return [json.loads(text[start:stop] or own) for start, stop in itertools.pairwise(starts)]

    def _union(self, bits: int, length: int, action: str) -> int:
        """Bitwise or over all ranks, in log2(size) exchanges with ranks ever further away."""
        assert self._hosts is not None
        size, rank, distance = self.channel.size, self.channel.rank, 1
        while distance < size:
            outbox, inbox = bytearray(bits.to_bytes(length, "little")), bytearray(length)
            source = (rank - distance) % size
            try:
                receive = self._hosts.recv([torch.frombuffer(inbox, dtype=torch.uint8)], source, MEETING_TAG)
                send = self._hosts.send(
                    [torch.frombuffer(outbox, dtype=torch.uint8)], (rank + distance) % size, MEETING_TAG
                )
                receive.wait(self._timeout)
                send.wait(self._timeout)
            except RuntimeError as error:
                raise DeepSpeedExtError(
                    f"Rank {self.channel.ranks[rank]} was about to {action} and lost contact while waiting for rank "
                    f"{self.channel.ranks[source]}: some rank died, or stalled for more than the "
                    f"{self._timeout.total_seconds():g} s of init_distributed's timeout."
                ) from error
            bits |= int.from_bytes(inbox, "little")
            distance *= 2
        return bits

    def _check_in_step(self) -> None:
        """NCCL does not block the host, so a rank can come here with a collective that another has never started."""
        counts = list(map(str, self.collect(self.channel.started)))
        if len(set(counts)) > 1:
            told = describe_ranks(self.channel, counts, lambda ranks, count: f"{count} on {ranks}")
            raise DeepSpeedExtError(
                f"The ranks' collectives are out of step ({told}): some rank failed between agreeing on one and "
                "starting it, as when it runs out of memory. Training cannot go on. Restart from a checkpoint."
            )

    def _describe(self, trails: list[list[str]]) -> str:
        steps = enumerate(itertools.zip_longest(*trails, fillvalue="do something else"))
        position, actions = next((i, actions) for i, actions in steps if len(set(actions)) > 1)
        in_trail = any(position < len(trail) - 1 for trail in trails)
        advice = self._advice if in_trail else "Every rank must make the same calls in the same order."
        told = describe_ranks(self.channel, list(actions), lambda ranks, action: f"{ranks} went to {action}")
        return f"Ranks took different paths: {told}. {advice}"


def describe_ranks(channel: Channel, values: list[str], phrase: Callable[[str, str], str]) -> str:
    ranks_by_value: dict[str, list[int]] = {}
    for rank, value in zip(channel.ranks, values, strict=True):
        ranks_by_value.setdefault(value, []).append(rank)
    return "; ".join(phrase(rank_listing(ranks), value) for value, ranks in ranks_by_value.items())


def _fingerprint(data: bytes) -> int:
    """A hash and its complement: after a union, a bit set in both shows that the ranks' hashes differed."""
    digest = int.from_bytes(hashlib.blake2b(data, digest_size=_WORD // 8).digest(), "little")
    return digest | (digest ^ _WORD_MASK) << _WORD


def _differs(fingerprints: int) -> bool:
    return bool(fingerprints & fingerprints >> _WORD & _WORD_MASK)
