"""What ranks compare in an exchange. The sentences are for messages only."""

import enum
import functools
import hashlib
from typing import Any, NamedTuple


class Kind(enum.Enum):
    START = "start the engine"
    BACKWARD = "run backward"
    GATHER = "gather weights"
    WRITE = "write to weights"
    WRITE_TO = "write to {}"
    EDIT = "apply {} to the .grad of {}"
    HOOK_WHOLES = 'call "full" hooks (selection {})'
    REDUCE = "reduce gradients"
    REDUCE_ON_REQUEST = "reduce gradients on request"
    LEAVE_COALESCING = "leave coalesce_grad_reduction()"
    READ = "call {}"
    DROP = "drop the gradients with zero_grad()"
    DISCARD = "discard the window"
    CHECK_OVERFLOW = "check the gradients"
    CLIP = "clip the gradients"
    STEP = "step"
    UPDATE = "update the weights"
    ADD = "add a probe's gradients"
    GATHER_AGAINST = "gather `against` for engine.per_sample()"
    ASSIGN_OWNERS = "give the parameters owners (checksum {})"
    TRAIN = "begin to train {}"
    FINISH_OWNED = "finish the step on whole parameters"
    CHANGE_STATE = "change the optimizer's state: {}"
    END_FORWARD = "end its forward pass"
    JOIN = "leave engine.join()"
    STAY_JOINED = "wait at the end of engine.join()"


class Vote(enum.IntFlag):
    """What may differ between the ranks. An exchange tells each whether it holds on any."""

    NONE = 0
    MID_PASS = enum.auto()  # more collectives of this pass are to come
    COMMUNICATES = enum.auto()  # backward has run collectives that are not ours
    HOOKS_BUCKETS = enum.auto()
    HAS_GRADIENTS = enum.auto()
    HAS_STEP_HOOKS = enum.auto()
    HAS_OPTIMIZER_HOOKS = enum.auto()
    HAS_MODEL_CHANGES = enum.auto()
    NEEDS_NORM = enum.auto()  # none has been measured, or the gradients may have changed since
    NO_EARLY_NORM = enum.auto()  # see Note [The early norm]
    HAS_COPY = enum.auto()  # the program still refers to values that are about to be replaced
    LACKS_COPY = enum.auto()
    HOLDS_UNREDUCED = enum.auto()
    NEEDS_WEIGHTS = enum.auto()
    OPTIONAL = enum.auto()  # if the ranks differ, this one goes on alone
    ALONE = enum.auto()  # never cast: the answer to either of those two, where the others do not take part
    PATIENT = enum.auto()  # beside either of those two: it does not go on without a rank that may only be slow
    NEEDS_ALL = enum.auto()  # it raises if another rank is held up at a later point
    ABSENT = enum.auto()  # a proxy casts this ballot
    LATE = enum.auto()  # and only the ranks that summoned it know that they may read alone
    READS_UNREDUCED = enum.auto()  # at the store barrier, where ranks that hold only reduced gradients must come too
    JOINED = enum.auto()
    MISSED_UPDATES = enum.auto()  # its program has, while it was joined
    FAILED = enum.auto()  # its forward pass has raised in training
    FAILED_READING = enum.auto()  # or in an evaluation
    READS = enum.auto()  # outside the training passes, where its program is not ready for another rank's `FAILED`
    OWES_BACKWARD = enum.auto()  # of the schedule that the ranks have agreed on
    BEGAN_BACKWARD = enum.auto()
    SCHEDULE_FITS = enum.auto()
    SCHEDULE_FAILS = enum.auto()


CAN_GO_ALONE = Vote.NEEDS_WEIGHTS | Vote.OPTIONAL


class Op:
    """Something that all ranks must do alike. `args` are numbers, strings and tuples of those."""

    def __init__(self, kind: Kind, *args: Any, engine: int = 0) -> None:
        self.kind, self.args, self.engine = kind, args, engine

    @functools.cached_property
    def digest(self) -> int:
        return _digest(repr((self.kind.name, self.args, self.engine)).encode())

    def __str__(self) -> str:
        return str(self.kind.value.format(*self.args)) + f" in engine number {self.engine + 1}" * (self.engine > 0)


class Agreed(NamedTuple):
    """What a rank brings to an exchange, and then the unions of that over all ranks."""

    votes: Vote
    members: int = 0  # a bit set

    @property
    def digest(self) -> int:
        """Of the members. `hash` would fold them at 61 bits, and make far-apart ones alike."""
        return _digest(self.members.to_bytes(self.members.bit_length() // 8 + 1, "little"))


def _digest(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=7).digest(), "little")
