"""Backward passes that no `step()` has followed, which `zero_grad()` drops.

A pass is summed into the window at once. To take it out from among micro-batches needs a copy from before, which
doubles the gradients' memory. So one is made only for a pass that comes from elsewhere, as a generator's through its
critic does.
"""

import enum
from collections.abc import Callable

from ..comm.ops import Kind, Op
from ..errors import WindowError
from ..gradients.savepoint import Savepoint
from ..gradients.window import Window


class Origin(enum.Enum):
    """Whom a backward pass is for, as far as that is known when it begins."""

    OWN = enum.auto()
    SHARED = enum.auto()  # this engine or another, whichever steps next
    FOREIGN = enum.auto()


class ExtraPasses:
    """Owns the passes since the last `step()`, and the copy that takes them back."""

    _steps = 0  # of all engines

    def __init__(self, window: Window) -> None:
        self._window = window
        self.has_micro_batches = False  # which a step has followed
        self._latest: Origin | None = None
        self._accumulates = False  # the program has said that the latest is in mid-window, which stands for a step
        self._began_at = 0
        self._before: Savepoint | None = None

    def begin(self, origin: Origin, is_mid_window: bool) -> bool:
        """Returns whether it has made a copy."""
        if self._accumulates:
            self._keep()
        if copies := self._latest is None and self.has_micro_batches and origin is not Origin.OWN:
            self._before = Savepoint(self._window)
        self._latest, self._began_at = origin, ExtraPasses._steps
        self._accumulates = is_mid_window and origin is not Origin.FOREIGN
        return copies

    def is_foreign(self) -> bool:
        """Of the latest pass. A step of this engine's would have ended it, so any since then was another's."""
        return self._latest is Origin.FOREIGN or (self._latest is Origin.SHARED and self._began_at < ExtraPasses._steps)

    def is_accumulating(self) -> bool:
        """The window holds micro-batches, and nothing else."""
        if self._latest is None:
            return self.has_micro_batches or self._window.is_open
        return self._accumulates and not self.is_foreign()

    def drop(self, close_window: Callable[[], None]) -> None:
        before = self._before
        if before is None and self.has_micro_batches:
            raise WindowError(
                "zero_grad() cannot drop the last backward pass, because it is already summed with earlier "
                "micro-batches. Run a pass that is not for training inside engine.probe(). To keep the pass, call "
                "step() before zero_grad(). To drop the micro-batches too, call engine.grads.discard()."
            )
        self._window.comm.rank_sync.log(Op(Kind.DROP))
        close_window()
        if before is not None:
            before.add_to_window()
            self.has_micro_batches = True

    def note_step(self) -> None:
        ExtraPasses._steps += 1
        self._keep()

    def forget(self) -> None:
        self._keep()
        self.has_micro_batches = False

    def _keep(self) -> None:
        self.has_micro_batches |= self._latest is not None or self._window.is_open
        self._latest, self._accumulates, self._before = None, False, None
