"""Where each rank's main thread is, so that no rank waits for one that is waiting for it.

Note [Proxies]
A rank cannot withdraw from an exchange, and one that sits in the program's own `barrier()` will never come to it. So a
rank that waits, and could do without the others, asks where they are. If each is in the exchange or is held up at a
later point of the program, it summons their proxies. A proxy is a thread that casts its rank's ballot as absent. A
lock settles whether the proxy or the main thread attends, so every exchange has one ballot from each rank.

A rank that is merely slow is waited for. It might still have to write the shards that the asker would read.
"""

import atexit
import contextlib
import enum
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from typing import NamedTuple

from ..log import logger
from .ballot import BALLOT_BYTES, Ballot, Tally
from .foreign import ForeignCollectives
from .hosts import Hosts
from .ops import CAN_GO_ALONE, Vote
from .server import Answer, Server
from .shard_server import ShardServer

WARN_AFTER = 60.0  # seconds
_TICK = 0.05


class Activity(enum.IntEnum):
    RUNNING = enum.auto()
    EXCHANGING = enum.auto()
    CALLING = enum.auto()  # at the store barrier of a call that needs all ranks
    ENDING = enum.auto()  # the program is over


class Status(NamedTuple):
    activity: int
    votes: int
    exchanges: int
    calls: int
    foreign: int  # collectives on the groups that hold both this rank and the asker
    waits_for: int | None
    steps: int


class _Wait(NamedTuple):
    since: float
    purpose: object
    votes: Vote


class Presence:
    """Owns this rank's attendance at exchanges. See Note [Proxies]."""

    def __init__(self, hosts: Hosts, server: Server, foreign: ForeignCollectives) -> None:
        self._hosts, self._server, self._foreign = hosts, server, foreign
        self.shard_server = ShardServer(hosts, server)
        self.standing = Vote.NONE  # towards a schedule's backward pass
        self._activity, self._votes = Activity.RUNNING, Vote.NONE
        self._exchanges = self._calls = 0
        self.steps = 0  # calls of `step()` since all ranks were last at one point
        self._attending = threading.Lock()
        self._wait: _Wait | None = None
        self._held_up: int | None = None  # the rank whose absence this one has last gone alone for
        self._alerted_at = -1
        server.handlers |= {"status": lambda asker: Answer(self.status(asker)), "attend": self._on_summons}
        server.handlers["alert"] = self._on_alert

    def start(self) -> None:
        """All ranks must come to it."""
        self._server.start()
        this = weakref.ref(self)
        threading.Thread(target=_watch, args=[this], name="deepspeed_ext waits", daemon=True).start()
        atexit.register(_at_exit, this)

    @contextlib.contextmanager
    def exchanging(self, purpose: object, votes: Vote) -> Iterator[None]:
        with self._attending:
            self._activity, self._votes = Activity.EXCHANGING, votes
            self._wait, self._held_up = _Wait(time.monotonic(), purpose, votes), None
            try:
                yield
            finally:
                self._wait, self._activity, self._votes = None, Activity.RUNNING, Vote.NONE
                self._exchanges += 1

    def cast(self, purpose: object, votes: Vote, *fields: int) -> Tally:
        ballot = Ballot(votes | self.standing, *self._foreign.since_base(self._hosts.ranks), *fields)
        return Tally.of(self._hosts.union(ballot.pack(), BALLOT_BYTES, purpose))

    @contextlib.contextmanager
    def calling(self, number: int, votes: Vote) -> Iterator[None]:
        self._calls, self._activity, self._votes = number + 1, Activity.CALLING, votes
        try:
            yield
        finally:
            self._activity, self._votes = Activity.RUNNING, Vote.NONE

    def status(self, asker: int) -> Status:
        foreign, _ = self._foreign.since_base([self._hosts.ranks[asker], self._hosts.ranks[self._hosts.rank]])
        waits_for = self._hosts.awaited if self._activity is Activity.EXCHANGING else self._held_up
        return Status(
            self._activity, self._votes | self.standing, self._exchanges, self._calls, foreign, waits_for, self.steps
        )

    # Waiting

    def summon_if_in_vain(self, votes: Vote) -> None:
        """For a rank that waits in an exchange."""
        number, others = self._exchanges, [m for m in range(self._hosts.size) if m != self._hosts.rank]
        if (found := self._find_absent()) is None:
            return
        member, status = found
        if not self._waits_for_my_backward(status):
            if not votes & CAN_GO_ALONE or not self._is_held_up(member, status):
                return
            if not all(self._cannot_go_on(other, self._ask(other)) for other in others if other != member):
                return
            self._held_up = member
        for other in others:
            self._server.ask(other, "attend", number)

    def has_gone_alone(self) -> bool:
        """In its last exchange, this rank has found another held up at a later point."""
        return self._held_up is not None

    def still_absent(self) -> Vote:
        """The votes of the rank that this one has last gone alone for, if an exchange would again be in vain."""
        if (member := self._held_up) is None:
            return Vote.NONE
        with contextlib.suppress(OSError):
            status = self._ask(member)
            if self._is_held_up(member, status) and not self._waits_for_my_backward(status):
                return Vote(status.votes) | Vote.ABSENT
        return Vote.NONE

    def is_behind_the_callers(self) -> bool:
        """Whether the ranks at the store barrier have stepped since, and so are at a later call than this one."""
        statuses = (self._ask(member) for member in range(self._hosts.size) if member != self._hosts.rank)
        return any(status.activity == Activity.CALLING and status.steps > self.steps for status in statuses)

    def has_gone_on(self, member: int) -> bool:
        """Whether it will not come to the call that this rank is making."""
        with contextlib.suppress(OSError):
            status = self._ask(member) if self._server.is_running else None
            return status is not None and (status.activity == Activity.ENDING or self._waits_for_me(status))
        return True

    def attend_as_proxy(self, number: int) -> None:
        if self._attending.acquire(blocking=False):  # or the main thread has come after all
            try:
                if number == self._exchanges:
                    self.cast("vote for its main thread", self._votes | Vote.ABSENT)
                    self._exchanges += 1
            finally:
                self._attending.release()

    def _on_summons(self, number: int) -> Answer:
        threading.Thread(target=self.attend_as_proxy, args=[number], name="deepspeed_ext proxy", daemon=True).start()
        return Answer()

    def _ask(self, member: int) -> Status:
        return Status(*self._server.ask(member, "status", self._hosts.rank))

    def _find_absent(self) -> tuple[int, Status] | None:
        """Follows the ranks that wait for one another, so that a slow rank does not get a question from every side."""
        member, seen = self._hosts.awaited, {self._hosts.rank}
        while member is not None and member not in seen:
            seen.add(member)
            if (status := self._ask(member)).exchanges != self._exchanges:
                return None
            is_at_a_later_point = self._is_held_up(member, status) or self._waits_for_my_backward(status)
            if status.activity != Activity.EXCHANGING and (status.waits_for is None or is_at_a_later_point):
                return member, status
            member = status.waits_for
        return None

    def _is_held_up(self, member: int, status: Status) -> bool:
        if status.exchanges != self._exchanges or status.activity == Activity.EXCHANGING:
            return False
        is_calling = status.activity == Activity.CALLING and status.calls > self._calls
        return is_calling or status.activity == Activity.ENDING or status.foreign > self.status(member).foreign

    def _cannot_go_on(self, member: int, status: Status) -> bool:
        return self._is_held_up(member, status) or (
            status.exchanges == self._exchanges and status.waits_for is not None
        )

    def _waits_for_my_backward(self, status: Status) -> bool:
        is_behind = Vote.OWES_BACKWARD in self.standing and Vote.BEGAN_BACKWARD in Vote(status.votes)
        return is_behind and status.exchanges == self._exchanges

    def _waits_for_me(self, status: Status) -> bool:
        is_exchanging = status.activity == Activity.EXCHANGING and status.exchanges == self._exchanges
        return (is_exchanging and not status.votes & CAN_GO_ALONE) or self._waits_for_my_backward(status)

    def look(self, last_look: float) -> float:
        """The watching thread's turn. It asks ever more seldom, and returns the time of its last question."""
        wait, now = self._wait, time.monotonic()
        if wait is None or now - wait.since < _TICK or now - last_look < min((now - wait.since) / 4, 1):
            return last_look
        if wait.votes & CAN_GO_ALONE or Vote.OWES_BACKWARD in self.standing:
            self.summon_if_in_vain(wait.votes)
        if last_look - wait.since <= WARN_AFTER < now - wait.since:
            self._warn_of_stall(wait.purpose)
        return now

    def _warn_of_stall(self, purpose: object) -> None:
        if (found := self._find_absent()) is not None and found[0] == self._hosts.awaited:  # few ranks speak for all
            logger.warning(
                "deepspeed_ext: rank %d is about to %s and has waited %g s for %s. If they are not just slow, the "
                "likely cause is that the ranks have unequal numbers of batches, which needs engine.join().",
                self._hosts.ranks[self._hosts.rank],
                purpose,
                WARN_AFTER,
                self._hosts.listing([found[0]]),
            )

    # Failing and ending

    def alert(self) -> None:
        """Tells the other ranks, which are replaying and so hear nothing else, that this one has raised."""
        for member in set(range(self._hosts.size)) - {self._hosts.rank}:
            with contextlib.suppress(OSError):
                self._server.ask(member, "alert", self._exchanges)

    def is_alerted(self) -> bool:
        return self._alerted_at == self._exchanges

    def _on_alert(self, number: int) -> Answer:
        self._alerted_at = number
        return Answer()

    def serve_to_the_end(self) -> None:
        """At exit. Another rank may still read this one's shards, unless it waits for this one or there is a crash."""
        self._activity = Activity.ENDING
        if hasattr(sys, "last_value") or not self._server.is_running or not self.shard_server.has_any():
            return
        members, start = [m for m in range(self._hosts.size) if m != self._hosts.rank], time.monotonic()
        while (
            members and time.monotonic() - max(start, self.shard_server.last_read) < self._hosts.timeout.total_seconds()
        ):
            status = None
            with contextlib.suppress(OSError):
                status = self._ask(members[0])
            if status is None or status.activity == Activity.ENDING:
                del members[0]
            elif self._waits_for_me(status) or self._is_held_up(members[0], status):
                break
            else:
                time.sleep(_TICK)
        with self._attending:  # a proxy's last ballot
            pass


def _at_exit(reference: "weakref.ref[Presence]") -> None:
    if (presence := reference()) is not None:
        presence.serve_to_the_end()


def _watch(reference: "weakref.ref[Presence]") -> None:
    """A thread, because a wait on gloo that times out closes the connection."""
    last_look = 0.0
    while (presence := reference()) is not None:
        with contextlib.suppress(OSError, IndexError):  # a rank or the world has gone, which the wait will report
            last_look = presence.look(last_look)
        del presence
        time.sleep(_TICK)
