"""How ranks make sure that they are about to do the same thing.

Note [Checks]
A collective that ranks enter with different contents mixes their data, hangs or aborts. So ours follow a check, in
which the hosts exchange a fingerprint of one fixed size. Whatever the ranks were about to do, the fingerprints fit,
and all ranks learn alike whether they differ. A check never waits for a device.
"""

import itertools
import json
from collections.abc import Iterable
from typing import Any

from .._torch import collectives_started
from ..errors import DeepSpeedExtError, RankMismatchError
from .group import CommGroup
from .hosts import Hosts
from .ops import ADVICE, Agreed, Op, Vote
from .progress import Progress
from .store_barrier import StoreBarrier

_WORD = 64
_WORD_MASK = (1 << _WORD) - 1


class Checks:
    """Owns the log of operations since the last check."""

    def __init__(self, hosts: Hosts) -> None:
        self.hosts = hosts
        self.progress = Progress(hosts)
        self.barrier = StoreBarrier(hosts, self.progress)
        self.mismatches = 0
        self._log: list[Op] = []
        self._groups: set[CommGroup] = set()
        self._engines = itertools.count()

    def add_engine(self, groups: Iterable[CommGroup]) -> int:
        """From now on, ranks must have started equally many collectives on these. Returns the engine's number."""
        self._groups.update(groups)
        return next(self._engines)

    def foreign_collectives(self) -> int | None:
        """Rises with each collective of the program's own, on any group. None if some backend does not count."""
        total = collectives_started()
        return None if total is None else total - sum(group.started_on_backend for group in self._groups)

    def log(self, op: Op) -> None:
        """Record something that all ranks must do alike, to be compared at the next check."""
        self._log.append(op)

    def check(self, op: Op, votes: Vote = Vote.NONE, members: int = 0, most_members: int = 0) -> Agreed:
        """Raise unless all ranks are about to do `op`. See Note [Checks]."""
        return self._exchange(op, Agreed(votes, members), most_members)[0]

    def check_until_all_come(self, op: Op) -> None:
        """Check until all ranks have come to `op`. Those at something else get an error and may follow."""
        while True:
            try:
                self.check(op)
            except RankMismatchError:
                continue
            return

    def collect(self, value: Any) -> list[Any]:
        """Every rank's JSON-like `value`. Only for ranks that know that all have come."""
        own = json.dumps(value).encode()
        return [value] if self.hosts.size == 1 else list(map(json.loads, self.hosts.all_gather(own)))

    def _exchange(self, op: Op, offer: Agreed, most_members: int, proposal: int = 0) -> tuple[Agreed, bool]:
        """Also says whether all ranks have made the same `proposal`."""
        while self.hosts.size > 1:
            plan = hash((*(logged.digest for logged in self._log), op.digest, self._started()))
            (same_plan, same_members, same_proposal), votes = self._compare(
                op, offer.votes, plan, offer.digest, proposal
            )
            if same_plan:
                self._log.clear()
                members = offer.members if same_members else self.hosts.union(offer.members, -(-most_members // 8), op)
                return Agreed(votes, members), same_proposal
            if Vote.RAISES_ALONE in offer.votes or Vote.RAISES_ALONE not in votes:
                raise self._mismatch(op, votes)
            self._tell_logs(op)
        self._log.clear()
        return offer, False

    def _started(self) -> int:
        return sum(group.started for group in self._groups)

    def _compare(self, op: Op, votes: Vote, *hashes: int) -> tuple[list[bool], Vote]:
        """Each hash travels with its complement: after the union, a bit set in both shows that the ranks differed."""
        words = [word & _WORD_MASK for value in hashes for word in (value, ~value)]
        fingerprint = sum(word << _WORD * i for i, word in enumerate([*words, int(votes)]))
        with self.progress.in_check(op):
            union = self.hosts.union(fingerprint, (len(words) + 1) * _WORD // 8, op)
        clashes = union & union >> _WORD
        return [not clashes >> 2 * _WORD * i & _WORD_MASK for i in range(len(hashes))], Vote(
            union >> _WORD * len(words)
        )

    def _mismatch(self, op: Op, union: Vote) -> RankMismatchError:
        logs = self._tell_logs(op)
        if Vote.RAISES_ALONE not in union:
            self.mismatches += 1
            self._log.clear()
        steps = itertools.zip_longest(*logs, fillvalue=["do something else", ""])
        differing = next((step for step in steps if any(other != step[0] for other in step)), [log[-1] for log in logs])
        actions, advice = zip(*differing, strict=True)
        told = self.hosts.describe(list(actions), lambda ranks, action: f"{ranks} went to {action}")
        remedy = max(advice) or "Every rank must make the same calls in the same order."
        return RankMismatchError(f"Ranks took different paths: {told}. {remedy}")

    def _tell_logs(self, op: Op) -> list[list[list[str]]]:
        """NCCL does not block the host, so a rank can come here with a collective that another has never started."""
        counts = list(map(str, self.collect(self._started())))
        if len(set(counts)) > 1:
            told = self.hosts.describe(counts, lambda ranks, count: f"{count} on {ranks}")
            raise DeepSpeedExtError(
                f"The ranks' collectives are out of step ({told}): some rank failed between agreeing on one and "
                "starting it, as when it runs out of memory. Training cannot go on. Restart from a checkpoint."
            )
        return self.collect([[str(each), ADVICE.get(each.kind, "")] for each in [*self._log, op]])
