"""Lets one thread at a time gather, because the ranks' exchanges have a single order."""

import os
import queue
import selectors
import sys
import threading
import time
import traceback

from .._torch import inside_autograd
from ..errors import UnsupportedError

_PATIENCE = 1.0  # seconds
_WAITING_IN = {threading.__file__, queue.__file__, selectors.__file__}
_FORKED = -1
_owner: int | None = None


def has_claim() -> bool:
    return _owner == threading.get_ident() or inside_autograd()


def claim() -> None:
    """Makes this thread the one that gathers. It takes over from one that has ended, or is waiting for another."""
    global _owner
    if has_claim():
        return
    if _owner == _FORKED:
        raise UnsupportedError(
            "A forked process, such as a DataLoader's worker, cannot reach the other ranks' shards. Give it a clone()."
        )
    deadline = time.monotonic() + _PATIENCE
    while _is_busy(_owner):
        if time.monotonic() > deadline and threading.current_thread() is not threading.main_thread():
            raise UnsupportedError(
                "A second thread used a sharded weight or gradient while the first was running. Hand it a clone() or "
                "a copy.deepcopy(), or wait for it with join()."
            )
        time.sleep(0.01)
    _owner = threading.get_ident()


def _is_busy(thread: int | None) -> bool:
    """A wait inside this package, or for a new thread to start, is part of the thread's own work."""
    frame = sys._current_frames().get(thread or 0)
    if frame is None:
        return False
    if frame.f_code.co_filename not in _WAITING_IN and not frame.f_globals["__name__"].startswith("concurrent."):
        return True
    return any(
        each.f_code is threading.Thread.start.__code__
        or each.f_globals.get("__name__", "").startswith("deepspeed_ext.")
        for each, _ in traceback.walk_stack(frame)
    )


def _after_fork() -> None:
    global _owner
    _owner = None if _owner is None else _FORKED


os.register_at_fork(after_in_child=_after_fork)
