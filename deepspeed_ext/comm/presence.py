"""Where each rank's main thread is, so that no rank waits for one that is waiting for it.

Note [Proxies]
A rank cannot withdraw from an exchange, and one that sits in the program's own `barrier()` will never come to it. So a
rank that waits asks where the others are, and may summon their proxies. A proxy is a thread that casts its rank's
ballot as absent. A lock settles whether the proxy or the main thread attends, so each rank casts one ballot.

A rank that is seen to be at a later point of the program is *held up*, and its proxy is summoned at once. Any other
absent rank is *late*: it may be slow, or poll a file that the reader is to write. A reader waits a while for it, and
then goes on alone, provided that the late rank has reached the reader's generation. See Note [Generations].
"""

import atexit
import contextlib
import enum
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..log import logger
from .ballot import BALLOT_BYTES, Ballot, Tally
from .foreign import ForeignCollectives
from .hosts import Hosts
from .ops import CAN_GO_ALONE, Vote
from .server import Answer, Server
from .shard_server import ShardServer
from .world import when_world_ends

WARN_AFTER = 60.0  # seconds
PATIENCE = 5.0  # seconds for each rank that waits, because many that read alone at once would flood the hosts' links
_PATIENCE_WITH_A_GRAPH = 4  # times as long, since most such passes are training
_TICK = 0.05
_TICK_OF_A_READER = 0.004  # it is often alone, where a rank in training seldom is
_MINDS_ABSENCE = CAN_GO_ALONE | Vote.NEEDS_ALL


class Activity(enum.IntEnum):
    RUNNING = enum.auto()
    EXCHANGING = enum.auto()
    CALLING = enum.auto()  # at the store barrier of a call that needs all ranks
    ENDING = enum.auto()  # the program is over, or has destroyed its process group


class Status(NamedTuple):
    """All that other threads and ranks know of a main thread. It is replaced as a whole."""

    activity: Activity = Activity.RUNNING
    votes: Vote = Vote.NONE
    standing: Vote = Vote.NONE  # towards a schedule's backward pass
    exchanges: int = 0
    calls: int = 0
    steps: int = 0  # calls of `step()` since all ranks were last at one point
    generation: int = 0  # writes to served shards since then
    is_ahead: bool = False  # it has gone on without a late rank since then
    absent: int | None = None  # the rank that this one has gone on without
    # These two change without us, and are filled in for each asker.
    foreign: int = 0  # collectives on the groups that hold both this rank and the asker
    awaited: int | None = None


class _Absence(NamedTuple):
    """What the watching thread has found while its rank had the status `own`."""

    own: Status
    member: int
    is_late: bool


class Presence:
    """Owns this rank's status, and its attendance at exchanges. See Note [Proxies]."""

    def __init__(self, hosts: Hosts, server: Server, foreign: ForeignCollectives) -> None:
        self._hosts, self._server, self._foreign = hosts, server, foreign
        self._others = [member for member in range(hosts.size) if member != hosts.rank]
        self.shard_server = ShardServer(hosts, server, self._count_generation)
        self._status, self._publishing, self._attending = Status(), threading.Lock(), threading.Lock()
        self._wait: tuple[float, object] | None = None  # since when, and what for
        self._found: _Absence | None = None  # only the watching thread writes it
        self._alerted_at = -1
        self._reads = threading.Event()  # wakes the watching thread
        server.handlers |= {"status": lambda asker: Answer(self.status(asker)), "attend": self._on_summons}
        server.handlers["alert"] = self._on_alert

    def start(self) -> None:
        """All ranks must come to it."""
        self._server.start()
        this = weakref.ref(self)
        threading.Thread(target=_watch, args=[this, self._reads], name="deepspeed_ext waits", daemon=True).start()
        atexit.register(_at_exit, this)
        when_world_ends(self._outlast_world)  # which runs before the server's and the hosts' own ends

    # The status

    def status(self, asker: int) -> Status:
        while True:
            status, awaited = self._status, self._hosts.awaited
            # A thread that is inside torch when Python shuts down aborts the process.
            foreign = 0 if status.activity is Activity.ENDING else self._foreign_with(asker)
            if status is self._status:
                return status._replace(foreign=foreign, awaited=awaited)

    @property
    def standing(self) -> Vote:
        return self._status.standing

    @standing.setter
    def standing(self, standing: Vote) -> None:
        self._publish(standing=standing)

    @property
    def steps(self) -> int:
        return self._status.steps

    @steps.setter
    def steps(self, steps: int) -> None:
        self._publish(steps=steps)

    def note_meeting(self) -> None:
        """Inside an exchange that has found all ranks at one point of the program."""
        self._foreign.rebase()
        self._publish(steps=0, generation=0, is_ahead=False)

    def _count_generation(self) -> None:
        self._publish(generation=self._status.generation + 1)

    def _publish(self, **changes: Any) -> None:
        with self._publishing:  # a proxy counts exchanges beside the main thread
            self._status = self._status._replace(**changes)

    def _foreign_with(self, member: int) -> int:
        return self._foreign.since_base([self._hosts.ranks[member], self._hosts.ranks[self._hosts.rank]])[0]

    def _ask(self, member: int) -> Status:
        activity, votes, standing, *rest = self._server.ask(member, "status", self._hosts.rank)
        return Status(Activity(activity), Vote(votes), Vote(standing), *rest)

    # Attending

    @contextlib.contextmanager
    def exchanging(self, purpose: object, votes: Vote, since: float) -> Iterator[None]:
        with self._attending:
            self._publish(activity=Activity.EXCHANGING, votes=votes, absent=None)
            self._wait = since, purpose
            if Vote.READS in votes:
                self._reads.set()
            try:
                yield
            finally:
                self._wait = None
                self._publish(activity=Activity.RUNNING, votes=Vote.NONE, exchanges=self._status.exchanges + 1)

    def cast(self, purpose: object, votes: Vote, *fields: int) -> Tally:
        own = self._status
        ballot = Ballot(votes | own.standing, *self._foreign.since_base(self._hosts.ranks), *fields)
        tally = Tally.of(self._hosts.union(ballot.pack(), BALLOT_BYTES, purpose))
        if (found := self._found) is not None and found.own.exchanges == own.exchanges and Vote.ABSENT in tally.votes:
            self._publish(absent=found.member, is_ahead=own.is_ahead or found.is_late)
        return tally

    @contextlib.contextmanager
    def calling(self, number: int, votes: Vote) -> Iterator[None]:
        self._publish(activity=Activity.CALLING, votes=votes, calls=number + 1)
        try:
            yield
        finally:
            self._publish(activity=Activity.RUNNING, votes=Vote.NONE)

    def attend_as_proxy(self, number: int, why: Vote) -> None:
        if self._attending.acquire(blocking=False):  # or the main thread has come after all
            try:
                if number == (own := self._status).exchanges:
                    self.cast("vote for its main thread", own.votes | Vote.ABSENT | why)
                    self._publish(exchanges=number + 1)
            finally:
                self._attending.release()

    def _on_summons(self, number: int, why: int) -> Answer:
        arguments = [number, Vote(why)]
        threading.Thread(target=self.attend_as_proxy, args=arguments, name="deepspeed_ext proxy", daemon=True).start()
        return Answer()

    # What the main thread asks

    def has_found_absent(self) -> bool:
        """Whether this rank summoned the proxies to its last exchange for its own sake."""
        return self._status.absent is not None

    def still_absent(self, votes: Vote) -> Vote:
        """The votes of the rank that this one has gone on without, if an exchange would again be in vain."""
        own, found = self._status, self._found
        if own.absent is None or found is None or not votes & CAN_GO_ALONE:
            return Vote.NONE
        with contextlib.suppress(OSError):
            status = self._ask(own.absent)
            if found.is_late:
                is_away = status.exchanges == own.exchanges and status.activity is not Activity.EXCHANGING
                is_away &= own.generation == found.own.generation and Vote.PATIENT not in votes
            else:
                is_away = self._is_held_up(own, own.absent, status)
            if is_away and not _awaits_backward_of(own, status):
                return status.votes | status.standing | Vote.ABSENT
        return Vote.NONE

    def is_behind_the_callers(self) -> bool:
        """Whether the ranks at the store barrier have gone on since, and so are at a later call than this one."""
        callers = (each for each in map(self._ask, self._others) if each.activity is Activity.CALLING)
        return any(each.is_ahead or each.steps > self.steps for each in callers)

    def has_gone_on(self, member: int) -> bool:
        """Whether it will not come to the call that this rank is making."""
        with contextlib.suppress(OSError):
            status = self._ask(member) if self._server.is_running else None
            return status is not None and (status.activity is Activity.ENDING or _waits_for(self._status, status))
        return True

    # The watching thread

    def look(self, last_look: float) -> float:
        """It asks ever more seldom, and returns the time of its last question."""
        own, wait, now = self._status, self._wait, time.monotonic()
        if wait is None or own is not self._status:
            return last_look
        since, purpose = wait
        if is_reading := Vote.READS in own.votes:
            self._reads.set()
        if now - since < (_TICK_OF_A_READER if is_reading else _TICK) or now - last_look < min((now - since) / 4, 1):
            return last_look
        self.summon_if_in_vain(own, now - since)
        if last_look - since <= WARN_AFTER < now - since:
            self._warn_of_stall(own, purpose)
        return now

    def summon_if_in_vain(self, own: Status, waited: float) -> None:
        """For a rank that waits in an exchange."""
        is_joined = Vote.JOINED in own.votes and waited > PATIENCE
        if not own.votes & _MINDS_ABSENCE and Vote.OWES_BACKWARD not in own.standing and not is_joined:
            return
        found, why = self._find_absent(own), Vote.NONE
        if found is None or not _awaits_backward_of(own, found[1]):
            # A joined rank minds only a collective. At a call, the caller gets the error.
            minds = own.votes & _MINDS_ABSENCE or (is_joined and found and not _has_passed(own, found[1]))
            if found is not None and minds and self._are_all_held_up(own, *found):
                self._found = _Absence(own, found[0], is_late=False)
            elif (late := self._find_late(own, waited)) is not None:
                self._found, why = _Absence(own, late, is_late=True), Vote.LATE
            else:
                return
        for other in self._others:
            self._server.ask(other, "attend", own.exchanges, why)

    def _find_absent(self, own: Status) -> tuple[int, Status] | None:
        """Follows the ranks that wait for one another, so that a slow rank does not get a question from every side."""
        member, seen = self._hosts.awaited, {self._hosts.rank}
        while member is not None and member not in seen:
            seen.add(member)
            if (status := self._ask(member)).exchanges != own.exchanges:
                return None
            if status.activity is Activity.EXCHANGING:
                member = status.awaited
            elif status.absent is None or self._is_held_up(own, member, status) or _awaits_backward_of(own, status):
                return member, status
            else:
                member = status.absent
        return None

    def _is_held_up(self, own: Status, member: int, status: Status) -> bool:
        if status.exchanges != own.exchanges or status.activity is Activity.EXCHANGING:
            return False
        return _has_passed(own, status) or status.foreign > self._foreign_with(member)

    def _are_all_held_up(self, own: Status, member: int, status: Status) -> bool:
        """`member` is, and each of the others is too, or waits like this rank."""

        def cannot_go_on(other: int) -> bool:
            theirs = self._ask(other)
            is_waiting = theirs.activity is Activity.EXCHANGING or theirs.absent is not None
            return self._is_held_up(own, other, theirs) or (theirs.exchanges == own.exchanges and is_waiting)

        others = (other for other in self._others if other != member)
        return self._is_held_up(own, member, status) and all(map(cannot_go_on, others))

    def _find_late(self, own: Status, waited: float) -> int | None:
        """One of the absent ranks, once this one has waited long enough and may read the shards of each."""
        patience = PATIENCE if Vote.READS in own.votes else PATIENCE * _PATIENCE_WITH_A_GRAPH
        if not own.votes & CAN_GO_ALONE or Vote.PATIENT in own.votes or (waited := waited - patience) < 0:
            return None
        late, standings = None, own.standing
        for member in self._others:
            standings |= (status := self._ask(member)).standing
            if status.activity is Activity.EXCHANGING:
                waited -= patience
            elif status.generation < own.generation and not self._is_held_up(own, member, status):
                return None
            elif late is None or status.absent is None:  # rather not another reader, which will soon be back
                late = member
            if status.exchanges != own.exchanges or waited < 0:
                return None
        return None if Vote.OWES_BACKWARD | Vote.BEGAN_BACKWARD in standings else late

    def _warn_of_stall(self, own: Status, purpose: object) -> None:
        if (found := self._find_absent(own)) is not None and found[0] == self._hosts.awaited:  # few ranks speak for all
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
        for member in self._others:
            with contextlib.suppress(OSError):
                self._server.ask(member, "alert", self._status.exchanges)

    def is_alerted(self) -> bool:
        return self._alerted_at == self._status.exchanges

    def _on_alert(self, number: int) -> Answer:
        self._alerted_at = number
        return Answer()

    def serve_to_the_end(self, has_world: bool = True) -> None:
        """Another rank may still read this one's shards, unless it waits for this one or there is a crash."""
        self._publish(activity=Activity.ENDING)
        shards, limit = self.shard_server, self._hosts.timeout.total_seconds()
        if hasattr(sys, "last_value") or not self._server.is_running or not shards.has_any():
            return
        members, start = list(self._others), time.monotonic()
        while members and time.monotonic() - max(start, shards.last_read) < limit:
            own, status = self._status, None
            with contextlib.suppress(OSError):
                status = self._ask(members[0])
            if status is None or status.activity is Activity.ENDING:
                del members[0]
            elif _waits_for(own, status) or (has_world and self._is_held_up(own, members[0], status)):
                break
            else:
                time.sleep(_TICK)
        with self._attending:  # a proxy's last ballot
            pass

    def _outlast_world(self) -> None:
        """Inside `destroy_process_group`, unless an exception has led there. The groups' counts are gone by then."""
        if threading.current_thread() is threading.main_thread() and sys.exc_info()[0] is None:
            self.serve_to_the_end(has_world=False)


def _has_passed(own: Status, other: Status) -> bool:
    return other.activity is Activity.ENDING or (other.activity is Activity.CALLING and other.calls > own.calls)


def _awaits_backward_of(own: Status, other: Status) -> bool:
    is_behind = Vote.OWES_BACKWARD in own.standing and Vote.BEGAN_BACKWARD in other.standing
    return is_behind and other.exchanges == own.exchanges


def _waits_for(own: Status, other: Status) -> bool:
    is_exchanging = other.activity is Activity.EXCHANGING and other.exchanges == own.exchanges
    return (is_exchanging and not other.votes & _MINDS_ABSENCE) or _awaits_backward_of(own, other)


def _at_exit(reference: "weakref.ref[Presence]") -> None:
    if (presence := reference()) is not None:
        presence.serve_to_the_end()


def _watch(reference: "weakref.ref[Presence]", reads: threading.Event) -> None:
    """A thread, because a wait on gloo that times out closes the connection."""
    last_look = 0.0
    while (presence := reference()) is not None:
        with contextlib.suppress(OSError, IndexError):  # a rank or the world has gone, which the wait will report
            last_look = presence.look(last_look)
        del presence
        if reads.wait(_TICK):
            time.sleep(_TICK_OF_A_READER)
            reads.clear()
