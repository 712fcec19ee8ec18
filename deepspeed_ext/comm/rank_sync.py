"""Starts our collectives in one order on all ranks. See Note [Exchanges] in ballot.py and Note [Schedules]."""

import collections
import itertools
import json
import time
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from ..errors import RankMismatchError
from .ballot import Move, Tally, decide
from .foreign import ForeignCollectives
from .group import CommGroup
from .hosts import Hosts
from .mismatch import describe_absence, describe_mismatch
from .ops import CAN_GO_ALONE, Agreed, Kind, Op, Vote
from .presence import Presence
from .schedule import Entry, Fit, Launcher, Part, Pass, Replay, Schedules
from .server import Server
from .store_barrier import StoreBarrier
from .suppliers import Supplier, Suppliers
from .world import one_per_world

_VOTE_OF_FIT = {Fit.EXACTLY: Vote.SCHEDULE_FITS, Fit.WITH_DUMMIES: Vote.NONE, Fit.NOT: Vote.SCHEDULE_FAILS}


class RankSync:
    """Owns the pass under way, its replay, and the log of what all ranks must have done since they last agreed."""

    def __init__(self, hosts: Hosts, server: Server, foreign: ForeignCollectives) -> None:
        self.hosts, self._server = hosts, server
        self.presence = Presence(hosts, server, foreign)
        self.barrier, self.suppliers = StoreBarrier(hosts, self.presence), Suppliers(hosts)
        self.replayed = 0  # launches that needed no exchange
        self._pass: Pass | None = None
        self._replay: Replay | None = None
        self._owed: collections.deque[tuple[Any, Any]] = collections.deque()  # agreed on, and not yet started
        self._log: list[Op] = []
        self._failure = Vote.NONE
        self._groups: set[CommGroup] = set()
        self._engines = itertools.count()

    @staticmethod
    def of(group: CommGroup) -> "RankSync":
        """One for all engines on the same ranks, so that any two operations can be told apart."""
        hosts = group.hosts
        return one_per_world((RankSync, hosts), lambda: RankSync(hosts, Server(hosts), ForeignCollectives()))

    def add_engine(self, groups: Iterable[CommGroup]) -> int:
        """From now on, ranks must have started equally many collectives on these. Returns the engine's number."""
        self._groups.update(groups)
        return next(self._engines)

    # The pass

    def begin_forward(self, schedules: Schedules, kind: Hashable, position: int) -> None:
        self._begin_pass(schedules, kind, position, Part.FORWARD)

    def end_forward(self, expects_backward: bool) -> None:
        """The program's own code follows."""
        self._drain()
        if self.presence.is_alerted():
            self.check(
                Op(Kind.END_FORWARD), Vote.OPTIONAL | Vote.PATIENT | (Vote.NONE if expects_backward else Vote.READS)
            )
        if self._pass is not None and self._pass.part is Part.FORWARD:
            self._pass.part = Part.BETWEEN
            if not expects_backward:
                self.end_pass()

    def abandon_forward(self, expects_backward: bool) -> None:
        """It has raised. The other ranks get an error if this one calls `discard` next, and otherwise go on."""
        self._failure, self._pass = Vote.FAILED if expects_backward else Vote.FAILED_READING, None
        if self._replay is not None:
            self.presence.alert()
        self._drain()

    def begin_backward(self, schedules: Schedules, op: Op, position: int, reduces: bool) -> None:
        """`op` has whatever the backward's collectives depend on."""
        current, replay = self._pass, self._replay
        if current is None or current.part is Part.FORWARD or (current.part is Part.BETWEEN and not reduces):
            self._begin_pass(schedules, op.digest, position, Part.BACKWARD)
            return
        current.part = Part.BACKWARD
        if replay and replay.of is current and replay.backward and replay.backward[0].op.digest == op.digest:
            replay.begin_backward()
            self.presence.standing = Vote.BEGAN_BACKWARD
        if not self.follow(lambda entry: entry.op.digest == op.digest):
            current.add(Entry(op, Part.BACKWARD))

    def end_pass(self) -> None:
        self._drain()
        if self._pass is not None:
            self._pass.finish()
            self._pass = None

    def forget_pass(self) -> None:
        """What it launches is no guide to the next."""
        self._pass = None

    def _begin_pass(self, schedules: Schedules, kind: Hashable, position: int, part: Part) -> None:
        self.end_pass()
        self._pass = Pass(schedules, kind, position, part) if self.hosts.size > 1 else None

    # Replaying

    def is_replaying(self) -> bool:
        """And in the part of the pass that the due entries belong to."""
        replay = self._replay
        if replay is None or replay.of is not self._pass or replay.of.forecast is None:
            return False
        return replay.of.part is Part.FORWARD or (replay.of.part is Part.BACKWARD and not replay.backward)

    def is_scheduled(self, fits: Callable[[Entry], object]) -> bool:
        return self._replay is not None and any(map(fits, self._replay.due))

    def follow(self, fits: Callable[[Entry], object], may_skip: bool = False) -> Entry | None:
        """Launches the schedule's next entry if it `fits`. With `may_skip`, all up to the first one that does."""
        replay = self._replay
        if replay is None or not replay.due or self._owed:
            return None
        if not fits(replay.due[0]):
            if not may_skip or not self.is_scheduled(fits):
                return None
            while not fits(replay.due[0]):
                self._start_dummy(replay)
        self.replayed += 1
        return self._launch_next(replay)

    def _start_dummy(self, replay: Replay) -> None:
        replay.fit = Fit.WITH_DUMMIES if replay.fit is Fit.EXACTLY else replay.fit
        self._launch_next(replay)

    def _launch_next(self, replay: Replay) -> Entry:
        entry = replay.due.popleft()
        if replay.of is self._pass:
            replay.of.entries.append(entry)  # which is the forecast's next
        self._launch(entry)
        return entry

    def _launch(self, *entries: Entry) -> None:
        owed = self._owed
        for entry in entries:
            for item in entry.items:
                owed.append((entry.launcher, item))
        while owed:
            launcher, item = owed[0]
            launcher.start(item)
            owed.popleft()

    def _drain(self) -> None:
        """Starts all that the other ranks may start before their next exchange."""
        self._launch()
        while self._replay is not None and self._replay.due:
            self._start_dummy(self._replay)

    # Agreeing

    def log(self, op: Op) -> None:
        """Records something that all ranks must do alike, to be compared when they next agree."""
        self._log.append(op)

    def check(self, op: Op, votes: Vote = Vote.NONE, members: int = 0, most_members: int = 0) -> Agreed:
        """Ends the pass, and raises unless all ranks are about to do `op`. An `OPTIONAL` one gets `ALONE` instead."""
        self.end_pass()
        return self._agree(op, Agreed(votes, members), most_members)

    def require_all(self, op: Op, votes: Vote = Vote.NONE) -> Vote:
        """As `check`, but it also raises if the other ranks are held up at a later point, such as a barrier."""
        return self.check(op, votes | Vote.NEEDS_ALL).votes

    def check_until_all_come(self, op: Op) -> None:
        """Ranks that are at something else get an error, and may follow."""
        failure = self._failure
        while True:
            try:
                self.check(op, failure)
            except RankMismatchError:
                continue
            return

    def run(self, op: Op, launcher: Launcher, offer: Agreed, most_members: int) -> Agreed:
        """Launches what the ranks agree on, given each one's `offer`."""
        return self._agree(op, offer, most_members, launcher)

    def gather(self, supplier: Supplier, wants: int, votes: Vote = Vote.NONE) -> Agreed:
        """Launches a gather of what this rank or another wants. The result has `ALONE` if none can serve this one."""
        offer = Agreed(votes | Vote.NEEDS_WEIGHTS | Vote.MID_PASS, wants)
        return self._agree(supplier.op, offer, 0, supplier.launcher, supplier)

    def await_others(self) -> Op | None:
        """For a rank inside `join` that is through. Returns what the others are about to do, unless all are through."""
        agreed = self.check(Op(Kind.JOIN), Vote.JOINED)
        return self._tell_joined(None) if Vote.ALONE in agreed.votes else None

    def collect(self, value: Any) -> list[Any]:
        """Every rank's JSON-like `value`. Only for ranks that know that all have come."""
        own = json.dumps(value).encode()
        return [value] if self.hosts.size == 1 else list(map(json.loads, self.hosts.all_gather(own)))

    def _agree(
        self, op: Op, offer: Agreed, most: int, launcher: Launcher | None = None, supplier: Supplier | None = None
    ) -> Agreed:
        self._prepare_exchange(offer.votes)
        since = time.monotonic()
        while True:
            self._drain()
            if absent := self.presence.still_absent(offer.votes):
                return self._go_alone(absent)
            tally, move, launches = self._exchange(op, offer, most, launcher, supplier, since)
            since = since if tally.is_void else time.monotonic()
            if launches:
                self._record_and_launch(launches, tally)
            own = next((entry.agreed for entry in launches if entry.op is op), None)
            if move is Move.GO_ON and own is not None:
                return own
            if move is Move.GATHER and supplier is not None:
                return own or self._go_alone(tally.votes)
            if move in (Move.GO_ON, Move.GO_ALONE) or (move is Move.TELL_JOINED and Vote.JOINED in offer.votes):
                return self._go_alone(tally.votes)
            if move is Move.GIVE_UP:
                raise describe_absence(op)
            if move is Move.TELL_JOINED:
                self._tell_joined(op)
            elif move is Move.CATCH_UP and self._replay is not None:
                self._replay.begin_backward()
                self._replay.fit, self.presence.standing, self._pass = Fit.NOT, Vote.BEGAN_BACKWARD, None

    def _prepare_exchange(self, votes: Vote) -> None:
        if self.hosts.size > 1 and not self._server.is_running:
            self.presence.start()
        if self._pass is not None and self._pass.part is Part.BETWEEN:
            self.end_pass()
        if (replay := self._replay) is not None and replay.of is self._pass and Vote.MID_PASS in votes:
            self._drain()
            replay.fit, replay.of.forecast = Fit.NOT, None

    def _exchange(
        self, op: Op, offer: Agreed, most: int, launcher: Launcher | None, supplier: Supplier | None, since: float
    ) -> tuple[Tally, Move, list[Entry]]:
        """One exchange, and what it takes to learn what is to be launched."""
        current, log = self._pass, [] if offer.votes & CAN_GO_ALONE else self._log
        part = current.part if current else Part.BETWEEN
        request = hash((*(logged.digest for logged in log), op.digest, offer.digest if supplier else 0))
        proposal = current.proposal() if current and Vote.HOOKS_BUCKETS not in offer.votes else 0
        votes = offer.votes | _VOTE_OF_FIT[self._replay.fit] if self._replay else offer.votes
        with self.presence.exchanging(op, offer.votes, since):
            tally = self.presence.cast(op, votes, request, offer.digest, proposal, self._started())
            move = decide(offer.votes | self.presence.standing, tally, self.presence.has_found_absent())
            if not tally.is_void:
                self._end_replay(tally.votes)
            chosen: list[tuple[Op, Launcher | None, int]] = []
            if move is Move.RAISE:
                told = describe_mismatch(self.hosts, self.collect, self._started(), [*log, op])
                self._log.clear()
                raise told
            if move is Move.GATHER:
                pooled = self.suppliers.pool(supplier, offer.members, op)
                chosen = [(each.op, each.launcher, members) for each, members in pooled]
                move = Move.ASK_AGAIN if supplier and chosen and all(each[0] is not op for each in chosen) else move
            elif move is Move.GO_ON and supplier is not None:
                chosen = [(op, launcher, members) for members in [supplier.choose(offer.members, True)] if members]
            elif move is Move.GO_ON:
                members = offer.members if tally.same_members else self.hosts.union(offer.members, -(-most // 8), op)
                chosen = [(op, launcher, members)]
                log.clear()
                if Vote.MID_PASS not in tally.votes:
                    self._failure = Vote.NONE
                    self.presence.note_meeting()
                if not tally.votes & CAN_GO_ALONE:  # the same read on two ranks may be an earlier and a later one
                    self.presence.shard_server.drop_kept()
        tally = tally._replace(same_proposal=tally.same_proposal and proposal != 0)
        return tally, move, [Entry(each, part, Agreed(tally.votes, bits), how) for each, how, bits in chosen]

    def _record_and_launch(self, entries: list[Entry], tally: Tally) -> None:
        if Vote.HOOKS_BUCKETS in tally.votes:  # hooks must get each gradient in one piece, which only exchanges ensure
            self._pass = None
        elif Vote.MID_PASS not in tally.votes:
            self.end_pass()
        entries = [entry.planned() for entry in entries]
        if (current := self._pass) is not None:
            for entry in entries:
                current.add(entry)
            if tally.same_proposal and current.forecast is not None and len(entries) == 1:
                self._replay = Replay(current)
                self.presence.standing = Vote.OWES_BACKWARD if self._replay.backward else Vote.NONE
        self._launch(*entries)

    def _end_replay(self, votes: Vote) -> None:
        if (replay := self._replay) is not None:
            replay.of.schedules.note_replay(Vote.SCHEDULE_FAILS in votes or Vote.SCHEDULE_FITS not in votes)
            self._replay, self.presence.standing = None, Vote.NONE

    def _go_alone(self, votes: Vote) -> Agreed:
        self.forget_pass()
        return Agreed(votes | Vote.ALONE)

    def _tell_joined(self, op: Op | None) -> Op | None:
        told = filter(None, self.collect(op and [op.kind.name, op.engine]))
        return next((Op(Kind[kind], engine=engine) for kind, engine in told), None)

    def _started(self) -> int:
        return sum(group.started for group in self._groups)
