"""Backward passes that may not be meant for the update, such as a generator's through its critic.

While the engine counts micro-batches, a pass becomes one with the `step()` that follows it. Until then `zero_grad()`
drops it, and it alone. To take it out of a window that has micro-batches needs a copy from before, so one is made only
where that is likely: when several engines train, or the program has dropped a pass already.
"""

import enum
from collections.abc import Callable

from ..comm.ops import Kind, Op
from ..gradients.savepoint import Savepoint
from ..gradients.window import Window
from ..log import WarnOnce


class Purpose(enum.Enum):
    """What is known of a backward pass when it begins."""

    DECLARED = enum.auto()  # the program or a framework sets the window's bounds itself
    HELD_BACK = enum.auto()  # by `no_sync`, which says that it accumulates
    OWN = enum.auto()
    SHARED = enum.auto()  # it may be another engine's


class ExtraPasses:
    """Owns the passes since the last `step()`, and the copies that undo them or their dropping."""

    def __init__(self, window: Window) -> None:
        self._window, self._warn = window, WarnOnce()
        self._unstepped: list[Purpose] = []
        self._before: Savepoint | None = None
        # Some loops call `zero_grad()` before each pass and all their steps at the end. Those get the passes back.
        self._dropped: Savepoint | None = None
        self._steps_since_drop = 0
        self._saved_for = {Purpose.SHARED}

    def begin(self, purpose: Purpose) -> None:
        if self._dropped is not None and self._steps_since_drop:  # the program did mean to drop them
            self._dropped = None
            self._saved_for.add(Purpose.OWN)
        if purpose in (Purpose.DECLARED, Purpose.HELD_BACK):
            self._unstepped, self._before = [purpose], None
            return
        if not self._unstepped and self._window.is_open and purpose in self._saved_for:
            self._before = Savepoint(self._window)
        self._unstepped.append(purpose)

    def can_spare_earlier_passes(self) -> bool:
        return self._before is not None

    def drop(self, close_window: Callable[[], None]) -> None:
        """For `zero_grad()`, in a window that is open."""
        window, unstepped, before, dropped = self._window, self._unstepped, self._before, self._dropped
        if not unstepped or Purpose.DECLARED in unstepped:
            return
        if Purpose.HELD_BACK in unstepped:
            return self._warn(
                "zero_grad() keeps the gradients of backward passes under no_sync(), because those accumulate. "
                "To start over, call engine.grads.discard()."
            )
        if before is None and window.backwards > len(unstepped):
            self._unstepped = []
            self._saved_for.add(Purpose.OWN)
            return self._warn(
                "zero_grad() keeps a backward pass that no step() has followed, because it is already summed with "
                "earlier micro-batches. Later ones are dropped. Run such a pass inside engine.probe()."
            )
        if before is None and Purpose.SHARED not in unstepped:
            if dropped is not None:
                dropped.add_to_window()
            dropped = Savepoint(window)
        window.comm.rank_sync.log(Op(Kind.DROP))
        close_window()
        self._dropped, self._steps_since_drop = dropped, 0
        if before is not None:
            before.add_to_window()

    def note_step(self) -> None:
        if self._dropped is not None and not self._unstepped:  # this call belongs to a pass that was dropped
            self._dropped.add_to_window()
            self._dropped = None
        self._unstepped, self._before = [], None
        self._steps_since_drop += 1

    def forget(self) -> None:
        self._unstepped, self._before, self._dropped = [], None, None
