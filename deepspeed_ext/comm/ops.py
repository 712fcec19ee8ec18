"""What ranks compare in a check. The sentences are for messages only."""

import enum
import functools
import hashlib
from typing import Any, NamedTuple


class Kind(enum.Enum):
    START = "start the engine"
    RUN = "run {}"
    RUN_BACKWARD = "run the backward of {}"
    BACKWARD = "run backward"
    READ_PARAM = "read {!r} in {}"
    GATHER = "gather {} parameters (checksum {})"
    REFRESH = "gather frozen parameters again"
    HOOK_WHOLES = 'call "full" hooks (selection {})'
    REDUCE = "reduce gradients"
    REDUCE_MIDWAY = "reduce gradients in the middle of backward"
    REDUCE_ON_REQUEST = "reduce gradients on request"
    LEAVE_COALESCING = "leave coalesce_grad_reduction()"
    CONTINUE_READING = "go on with {} at {}"
    DROP = "drop the gradients with zero_grad()"
    DISCARD = "discard the window"
    CHECK_OVERFLOW = "check the gradients"
    STEP = "step"
    UPDATE = "update the weights"
    ADD = "add a probe's gradients"
    GATHER_AGAINST = "gather `against` for engine.per_sample()"
    ASSIGN_OWNERS = "give the parameters owners (checksum {})"
    STEP_OWNED = "step whole parameters"
    FINISH_OWNED = "finish the step on whole parameters"
    READ_STATE = "read the optimizer's {} of {}"
    END_PASS = "end this pass through the model"
    GO_ON = "go on"


class Vote(enum.IntFlag):
    """What may differ between the ranks. A check tells each whether it holds on any."""

    NONE = 0
    MID_PASS = enum.auto()  # more collectives of this pass are to come
    COMMUNICATES = enum.auto()  # backward has run collectives that are not ours
    HOOKS_BUCKETS = enum.auto()
    HAS_GRADIENTS = enum.auto()
    HAS_STEP_HOOKS = enum.auto()
    HAS_MODEL_CHANGES = enum.auto()
    HOLDS_UNREDUCED = enum.auto()
    RAISES_ALONE = enum.auto()  # if the ranks differ, this one raises and the others go on


_USE_A_LEAF = (
    "Under ZeRO-3 all ranks must gather the same modules in the same order. Mark the module that chooses between them "
    "as a leaf, so that it is gathered whole: call deepspeed.utils.set_z3_leaf_modules(model, [TheModuleClass]) "
    'before initialize, or list its name under "zero_optimization": {"leaf_module": {"names": [...]}}.'
)
ADVICE: dict[Kind, str] = dict.fromkeys([Kind.RUN, Kind.RUN_BACKWARD, Kind.READ_PARAM], _USE_A_LEAF)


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
    """What a rank brings to a check, and then the unions of that over all ranks."""

    votes: Vote
    members: int = 0  # a bit set

    @property
    def digest(self) -> int:
        """Of the members. `hash` would fold them at 61 bits, and make far-apart ones alike."""
        return _digest(self.members.to_bytes(self.members.bit_length() // 8 + 1, "little"))


def _digest(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=7).digest(), "little")
