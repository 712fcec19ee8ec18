"""What ranks compare in a check. The sentences are for messages only."""

import enum
import functools
import hashlib
from typing import Any


class Kind(enum.Enum):
    START = "start the engine"
    RUN = "run {}"
    RUN_BACKWARD = "run the backward of {}"
    READ_PARAM = "read {!r} in {}"
    GATHER = "gather {} parameters (checksum {})"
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
    GO_ON = "go on"


class Vote(enum.IntFlag):
    """What may differ between the ranks. A check tells each whether it holds on any."""

    NONE = 0
    IN_BACKWARD = enum.auto()
    HOOKS_BUCKETS = enum.auto()
    HAS_GRADIENTS = enum.auto()
    HAS_STEP_HOOKS = enum.auto()
    HAS_MODEL_CHANGES = enum.auto()
    HOLDS_UNREDUCED = enum.auto()
    GIVES_WAY = enum.auto()  # if the ranks differ, this one raises and the others go on


_USE_A_LEAF = (
    "Under ZeRO-3 all ranks must gather the same modules in the same order. Mark the module that chooses between them "
    "as a leaf, so that it is gathered whole: call deepspeed.utils.set_z3_leaf_modules(model, [TheModuleClass]) "
    'before initialize, or list its name under "zero_optimization": {"leaf_module": {"names": [...]}}.'
)
ADVICE: dict[enum.Enum, str] = dict.fromkeys([Kind.RUN, Kind.RUN_BACKWARD, Kind.READ_PARAM], _USE_A_LEAF)


class Op:
    """Something that all ranks must do alike. `args` are numbers, strings and tuples of those."""

    def __init__(self, kind: enum.Enum, *args: Any) -> None:
        self.kind, self.args = kind, args

    @functools.cached_property
    def digest(self) -> int:
        data = repr((self.kind.name, self.args)).encode()
        return int.from_bytes(hashlib.blake2b(data, digest_size=7).digest(), "little")

    def __str__(self) -> str:
        return str(self.kind.value.format(*self.args))
