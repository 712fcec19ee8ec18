"""Runs a pass's collectives: after a check each, or from a schedule. See Note [Schedules] in schedule.py."""

import collections
import functools
import time
from collections.abc import Callable, Hashable

from ..errors import RankMismatchError
from .checks import Checks
from .group import CommGroup
from .hosts import Hosts
from .ops import ADVICE, Agreed, Kind, Op, Vote
from .schedule import Entry, Launcher, Pass, Schedules
from .world import one_per_world

_END_PASS = Op(Kind.END_PASS)
_LONGEST_LOG = 4096
GRACE = 10.0  # seconds for which a rank that has left waits for the others to come back from the program's code


class RankSync(Checks):
    """Owns the pass under way, and what is left of the schedule that the ranks have agreed to replay."""

    def __init__(self, hosts: Hosts) -> None:
        super().__init__(hosts)
        self._pass: Pass | None = None
        self._agreed_rest: collections.deque[Entry] | None = None  # None unless the ranks are replaying
        self._segment_reached = 0
        self._owed: collections.deque[Callable[[], None]] = collections.deque()  # stand-ins that others wait for
        self.replayed = 0  # launches that needed no check

    @staticmethod
    def of(group: CommGroup) -> "RankSync":
        """One for all engines on the same ranks, so that any two operations can be told apart."""
        return one_per_world((RankSync, group.hosts), lambda: RankSync(group.hosts))

    def begin_pass(self, schedules: Schedules, kind: Hashable, position: int) -> None:
        self.end_pass()
        self._pass = Pass(schedules, kind, position) if self.hosts.size > 1 else None

    def is_in_pass(self) -> bool:
        return self._pass is not None

    def end_pass(self) -> None:
        if self._agreed_rest is not None:
            self._check_off_schedule(_END_PASS)
        if self._pass is not None:
            self._pass.finish()
            self._pass = None

    def end_segment(self) -> None:
        """The program's own code follows."""
        self.progress.user_code_follows()
        if (current := self._pass) is None or not current.has_begun_segment():
            return
        if self._agreed_rest and self._agreed_rest[0].segment > current.segment and not self._owed:
            self.progress.end_segment(current.segment)
        elif self._agreed_rest is not None:
            self._check_off_schedule(_END_PASS)
        current.segment += 1

    def mark(self, op: Op) -> None:
        """A turn that the schedule depends on, though ranks that are not replaying need not take it alike."""
        if (current := self._pass) is None:
            return
        if self._agreed_rest is not None and self._follow(op, None) is None:
            self._check_off_schedule(op)
        if self._agreed_rest is not None:
            self._agreed_rest.popleft()
        current.add(Entry(op, current.segment))

    def log(self, op: Op) -> None:
        self.mark(op)
        super().log(op)
        if len(self._log) >= _LONGEST_LOG and self._agreed_rest is None:
            self._check_off_schedule(Op(Kind.GO_ON))

    def check(self, op: Op, votes: Vote = Vote.NONE, members: int = 0, most_members: int = 0) -> Agreed:
        """Ends the pass: what follows such a check is never replayed."""
        agreed = self._check_off_schedule(op, votes, members, most_members)
        self.end_pass()
        return agreed

    def run(
        self,
        op: Op,
        owner: object,
        launcher: Launcher,
        offer: Agreed,
        most_members: int = 0,
        accepts: Callable[[Agreed], bool] = lambda agreed: True,
    ) -> Agreed:
        """Launch what the ranks agree on: now, given each one's `offer`, or in the schedule, if this rank `accepts`."""
        entry = self._follow(op, owner) if self._agreed_rest is not None else None
        if self._agreed_rest and entry is not None and entry.agreed is not None and accepts(entry.agreed):
            self._agreed_rest.popleft()
            self.replayed += 1
        else:
            segment = self._pass.segment if self._pass else 0
            entry = self._agree(Entry(op, segment, owner, offer, launcher), most_members)
        assert entry.agreed is not None
        if self._pass is not None:
            self._pass.add(entry)
        items = launcher.plan(entry.agreed)
        for position, item in enumerate(items):
            try:
                launcher.start(item)
            except BaseException:
                self._owed += [functools.partial(launcher.stand_in, each) for each in items[position:]]
                raise
        return entry.agreed

    def _follow(self, op: Op, owner: object) -> Entry | None:
        assert self._pass is not None
        entry = None if self._owed else self._pass.expected(op, owner)
        if entry is not None and entry.segment > self._segment_reached:
            self._segment_reached = entry.segment
            self.progress.begin_segment(entry.segment)
        return entry

    def _agree(self, offer: Entry, most_members: int) -> Entry:
        assert offer.agreed is not None
        current, votes = self._pass, offer.agreed.votes
        can_replay = self._agreed_rest is None and Vote.HOOKS_BUCKETS not in votes
        forecast = current.forecast if current and can_replay and current.expected(offer.op, offer.owner) else None
        proposal = hash((forecast.digest, len(current.entries))) if current and forecast else 0
        self._leave(offer.op)
        agreed, is_accepted = self._exchange(offer.op, offer.agreed, most_members, proposal)
        if Vote.HOOKS_BUCKETS in agreed.votes:  # hooks must get each gradient in one piece, which only checks ensure
            self._pass = None
        elif Vote.MID_PASS not in agreed.votes:
            self.end_pass()
        elif current and forecast and is_accepted:
            self._agreed_rest = collections.deque(forecast.entries[len(current.entries) + 1 :])
            self._segment_reached = current.segment
        return offer._replace(agreed=agreed)

    def _check_off_schedule(self, op: Op, votes: Vote = Vote.NONE, members: int = 0, most_members: int = 0) -> Agreed:
        self._leave(op)
        return super().check(op, votes, members, most_members)

    def _leave(self, op: Op) -> None:
        """Start all that the other ranks may still start before their next check."""
        self._start_owed()
        if (rest := self._agreed_rest) is None:
            return
        assert self._pass is not None
        self._pass.forecast, started = None, self._started()
        left_midway = bool(rest) and rest[0].segment == self._segment_reached
        while rest:
            if rest[0].segment > self._segment_reached and not self._another_rank_goes_on(op, left_midway):
                break
            *_, agreed, launcher = rest.popleft()
            if agreed is not None and launcher is not None:
                self._owed += [functools.partial(launcher.stand_in, item) for item in launcher.plan(agreed)]
                self._start_owed()
        self._agreed_rest = None
        self._pass.schedules.note_replay(was_wasteful=self._started() != started)

    def _start_owed(self) -> None:
        while self._owed:
            self._owed[0]()
            self._owed.popleft()

    def _another_rank_goes_on(self, op: Op, left_midway: bool) -> bool:
        """Waits until some rank has begun the next segment, or all are at the check."""
        progress, hosts, start = self.progress, self.hosts, time.monotonic()
        while True:
            posted, waited = progress.await_check(self._segment_reached), time.monotonic() - start
            if any(position.has_begun(self._segment_reached + 1) for position in posted.values()):
                self._segment_reached += 1
                return True
            absent = sorted(set(range(hosts.size)) - {m for m, position in posted.items() if position.is_in_check})
            if not absent:
                return False
            through = [m for m in absent if m in posted and posted[m].has_ended(self._segment_reached)]
            if through and left_midway and waited > GRACE:
                raise RankMismatchError(
                    f"Ranks took different paths: {hosts.listing([hosts.rank])} went to {op}, and "
                    f"{hosts.listing(through)} kept to the path of the earlier passes. {ADVICE.get(op.kind, '')}"
                )
            if waited > hosts.timeout.total_seconds():
                raise hosts.lost_contact(op, absent)
            time.sleep(min(0.1, 1e-4 * hosts.size + waited / 10))
