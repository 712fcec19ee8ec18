"""Makes a collective call of the user's succeed on all ranks or raise on all."""

import hashlib
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from .. import errors
from ..errors import DeepSpeedExtError, RankMismatchError
from ..log import listing
from .ops import Vote
from .rank_sync import RankSync

T = TypeVar("T")


def name_arguments(names: Iterable[str]) -> str:
    """Short enough for a message, and different for different lists."""
    names = list(names)
    shown = listing([repr(name) for name in names], most=3)
    return shown if len(names) <= 3 else f"{shown} [{hashlib.sha1(repr(names).encode()).hexdigest()[:8]}]"


def agree_on_call(
    rank_sync: RankSync,
    timeout: float | None,
    call: str,
    prepare: Callable[[], tuple[T, str, Any]],
    votes: Vote = Vote.NONE,
) -> tuple[T, list[Any]]:
    """`prepare` checks the arguments, and returns its result, their description and a detail for the other ranks.

    Returns that result and every rank's detail.
    """
    try:
        result, arguments, detail = prepare()
    except DeepSpeedExtError as problem:
        answer = [f"{call}(), which failed: {problem}", type(problem).__name__]
        try:
            rank_sync.barrier.attend(f"{call}()", {"failed": answer}, timeout, votes)
        except RankMismatchError as absence:
            raise problem from absence
        raise
    answers = rank_sync.barrier.attend(f"{call}()", {"call": f"{call}({arguments})", "detail": detail}, timeout, votes)
    calls = [answer.get("call") or answer["failed"][0] for answer in answers]
    if len(set(calls)) > 1:
        told = rank_sync.hosts.describe(calls, lambda ranks, text: f"{ranks} called {text}")
        kind = next((getattr(errors, a["failed"][1]) for a in answers if "failed" in a), RankMismatchError)
        raise kind(f"Ranks made different calls: {told}. Every rank must make the same call with the same arguments.")
    return result, [answer["detail"] for answer in answers]
