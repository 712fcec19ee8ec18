"""What the hosts exchange before a collective, and what each rank then does.

Note [Exchanges]
A collective that ranks enter with different contents mixes their data, hangs or aborts. So ours follow an exchange of
ballots between the hosts, which never waits for a device. Ballots have one size whatever the ranks are about to do,
and all ranks get the same tally. `decide` turns it into each rank's next move.

Ranks that want different weights are not an error. Whoever is in the exchange takes part in the gather, and then
exchanges again. A collective of ours must have one place among the program's own on all ranks, so ranks that have
started unequally many of those gather nothing, and those in need read their weights alone.
"""

import enum
from typing import NamedTuple

from .ops import CAN_GO_ALONE, Vote

_WORD = 64
_WORD_MASK = (1 << _WORD) - 1


class Ballot(NamedTuple):
    """All but `votes` are hashes or counts. None abstains."""

    votes: Vote
    foreign: int  # collectives on groups that hold all of these ranks
    other_foreign: int
    request: int | None = None
    members: int | None = None
    proposal: int | None = None  # of a schedule to replay
    started: int | None = None  # our own collectives

    def pack(self) -> int:
        """Each value travels with its complement: after the union, a bit set in both shows that the ranks differed."""
        bits = 0
        for value in reversed(self[1:]):
            bits = bits << 2 * _WORD | (0 if value is None else (value & _WORD_MASK) << _WORD | ~value & _WORD_MASK)
        return bits << _WORD | int(self.votes)


BALLOT_BYTES = (2 * len(Ballot._fields) - 1) * _WORD // 8


class Tally(NamedTuple):
    """The union of the votes, and which of the other fields were the same on all ranks."""

    votes: Vote
    same_foreign: bool
    same_other_foreign: bool
    same_request: bool
    same_members: bool
    same_proposal: bool
    same_started: bool

    @classmethod
    def of(cls, union: int) -> "Tally":
        clashes = union >> _WORD & union >> 2 * _WORD
        same = (not clashes >> 2 * _WORD * field & _WORD_MASK for field in range(len(cls._fields) - 1))
        return cls(Vote(union & _WORD_MASK), *same)

    @property
    def is_void(self) -> bool:
        """Some rank is missing, or has still to start collectives that another has."""
        return Vote.ABSENT in self.votes or Vote.OWES_BACKWARD | Vote.BEGAN_BACKWARD in self.votes

    @property
    def is_in_order(self) -> bool:
        """A collective now would have the same place on all ranks. Other groups matter only to ranks that differ."""
        return self.same_foreign and (self.same_other_foreign or self.same_request)


class Move(enum.Enum):
    GO_ON = enum.auto()  # all ranks are about to do the same
    GATHER = enum.auto()  # the weights that some ranks need
    GO_ALONE = enum.auto()
    CATCH_UP = enum.auto()  # with the scheduled backward pass that another rank has begun
    TELL_JOINED = enum.auto()  # what the others are about to do
    ASK_AGAIN = enum.auto()
    RAISE = enum.auto()  # on all ranks
    GIVE_UP = enum.auto()  # and raise, on this rank alone


def decide(own: Vote, tally: Tally, has_summoned: bool) -> Move:
    """See Note [Exchanges]. `has_summoned` says that this rank itself has found the others absent."""
    votes = tally.votes
    may_go_alone = own & CAN_GO_ALONE and (has_summoned or Vote.LATE not in votes)
    without_others = Move.GO_ALONE if may_go_alone else Move.ASK_AGAIN
    if tally.is_void:
        if has_summoned and own & (Vote.NEEDS_ALL | Vote.JOINED):
            return Move.GIVE_UP
        is_behind = Vote.OWES_BACKWARD | Vote.BEGAN_BACKWARD in votes
        if not is_behind or (own & CAN_GO_ALONE and not tally.same_foreign):
            return without_others
        return Move.CATCH_UP if Vote.OWES_BACKWARD in own else Move.ASK_AGAIN
    if not tally.same_started:
        return Move.RAISE
    if tally.same_request and (tally.is_in_order or not votes & CAN_GO_ALONE):
        return Move.GO_ON
    if Vote.FAILED_READING in votes or (Vote.FAILED in votes and Vote.READS not in votes):
        return Move.RAISE
    if Vote.OPTIONAL in votes:
        return Move.GO_ALONE if Vote.OPTIONAL in own else Move.ASK_AGAIN
    if Vote.NEEDS_WEIGHTS in votes:
        return Move.GATHER if tally.is_in_order else without_others
    return Move.TELL_JOINED if Vote.JOINED in votes else Move.RAISE
