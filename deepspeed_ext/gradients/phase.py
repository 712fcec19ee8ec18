"""What a window is busy with, and which calls that rules out."""

import contextlib
import enum
from collections.abc import Callable, Iterator

from .._torch import inside_autograd
from ..errors import WindowError


class Phase(enum.Enum):
    """A window that is in none of them is idle."""

    BACKWARD = enum.auto()  # autograd is running
    REDUCING = enum.auto()  # the last buckets, after autograd or at the step
    FAILED = enum.auto()  # one of those two raised, and the window has not been discarded
    BORROWED = enum.auto()  # `.grad` is in other hands
    PROBING = enum.auto()  # another window receives the gradients
    STEP_HOOKS = enum.auto()
    UPDATING = enum.auto()  # the optimizer's step


_BUSY = {Phase.BACKWARD, Phase.REDUCING}
_UNUSABLE = {*_BUSY, Phase.FAILED}

# What each kind of call must not meet.
FORWARD = {Phase.FAILED}
BACKWARD = {*_UNUSABLE, Phase.BORROWED}
REDUCE = _UNUSABLE
READ = {*_UNUSABLE, Phase.PROBING, Phase.UPDATING}
BORROW = {*READ, Phase.BORROWED}
DISCARD = {*_BUSY, Phase.BORROWED, Phase.PROBING}
PROBE = {*_UNUSABLE, Phase.BORROWED, Phase.PROBING}
LOAD = {*_BUSY, Phase.BORROWED}
ADD_HOOK = {Phase.PROBING}
UPDATE = {*_UNUSABLE, Phase.BORROWED, Phase.PROBING, Phase.STEP_HOOKS}

_REFUSALS = {
    **dict.fromkeys(_BUSY, "cannot be called during backward. A gradient hook is handed its gradient."),
    Phase.FAILED: (
        "cannot go on: a backward pass raised, and left this window's gradients incomplete. "
        "Call engine.grads.discard() on every rank, or, in a probe, start another probe."
    ),
    Phase.BORROWED: "cannot be called inside a grads.gathered() block.",
    Phase.PROBING: "cannot be called inside a probe. The probe's gradients are in probe.grads.",
    Phase.STEP_HOOKS: "cannot be called from a step hook.",
    Phase.UPDATING: (
        "cannot be called during the optimizer's step, which clips and unscales the gradients in place. "
        "Use engine.register_step_hook(fn)."
    ),
}


class Phases:
    """Owns a window's phase. Blocks nest, as a probe inside a step hook does, and a pass runs inside the innermost."""

    def __init__(self) -> None:
        self._blocks: list[Phase] = []
        self._pass: Phase | None = None
        self.on_pass: Callable[[Phase | None], None] = lambda phase: None

    def __contains__(self, phase: Phase) -> bool:
        return phase in self._blocks or phase is self._current_pass()

    def require(self, call: str, ruled_out: set[Phase]) -> None:
        for phase in (*self._blocks, self._current_pass()):
            if phase is not None and phase in ruled_out:
                raise WindowError(f"{call} {_REFUSALS[phase]}")

    def has_pass(self) -> bool:
        """One that is running, or has failed."""
        return self._pass is not None

    def owns_grad(self) -> bool:
        return Phase.BORROWED not in self._blocks and Phase.PROBING not in self._blocks

    def set_pass(self, phase: Phase | None) -> None:
        self._pass = phase
        self.on_pass(phase)

    @contextlib.contextmanager
    def block(self, phase: Phase) -> Iterator[None]:
        self._blocks.append(phase)
        try:
            yield
        finally:
            self._blocks.remove(phase)

    def _current_pass(self) -> Phase | None:
        # Nothing tells us when the program's own `loss.backward()` raises.
        return Phase.FAILED if self._pass is Phase.BACKWARD and not inside_autograd() else self._pass
