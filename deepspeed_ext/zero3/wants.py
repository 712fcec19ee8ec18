"""What a rank asks for in a round of gathers, and what all ranks gather when they ask for different things.

Note [Wants]
Serving every rank at once would let ranks on different paths drift apart, and then each block would be gathered once
for each rank. So a round serves those that are on a detour, such as an expert or a vision tower, and the others wait.
If none is, it serves the rank that is furthest behind. The ranks then meet again at the blocks that they share.
"""

import enum
from collections.abc import Sequence
from typing import NamedTuple

from .zero_param import ZeroParam


class Need(enum.Enum):
    DETOUR = enum.auto()  # this rank's recent passes did without it
    FORWARD = enum.auto()
    BACKWARD = enum.auto()
    PROGRAM = enum.auto()  # for the program's own eyes, so exactly as the partitions have it


class Wants(NamedTuple):
    """Bit sets over a model's parameters."""

    detour: int = 0
    forward: int = 0
    backward: int = 0
    program: int = 0
    ahead: int = 0  # to prefetch
    secondary: int = 0  # those of all these that have a secondary partition


class Choice(NamedTuple):
    """What all ranks gather, in this order."""

    needed: int = 0
    ahead: int = 0
    by_deepspeed: int = 0


def pack(fields: Sequence[int], width: int) -> int:
    return sum(field << width * position for position, field in enumerate(fields) if field)


def unpack(bits: int, width: int, count: int) -> list[int]:
    return [bits >> width * position & (1 << width) - 1 for position in range(count)]


def whom_to_serve(wants: Wants, params: Sequence[ZeroParam]) -> tuple[int, int]:
    """From the union of different wants, the parameters that are needed and those to prefetch. See Note [Wants]."""
    needed = wants.detour | wants.program
    if not needed and wants.forward:
        needed = wants.forward & params[(wants.forward & -wants.forward).bit_length() - 1].block
    elif not needed and wants.backward:
        needed = wants.backward & params[wants.backward.bit_length() - 1].block
    some_rank_waits = (wants.forward | wants.backward) & ~needed
    return needed, 0 if some_rank_waits else wants.ahead & ~needed
