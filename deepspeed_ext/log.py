"""The package's logger, and the helpers that its messages share."""

import difflib
import logging
import os
import sys
import warnings
from collections.abc import Iterable, Sequence

logger = logging.getLogger("deepspeed_ext")
_LIBRARIES = ("deepspeed_ext", "deepspeed", "torch", "contextlib")


def announce(message: str) -> None:
    """Log, on the first rank only, something that holds for all ranks.

    Always a warning, because Python shows nothing less unless the program sets up logging.
    """
    if os.environ.get("RANK", "0") == "0":
        logger.warning("deepspeed_ext: %s", message)


def warn(message: str) -> None:
    """For what the user may want to mend. It points to their line, and Python shows each text once for it."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    warnings.warn(f"deepspeed_ext: {escaped(message)}", stacklevel=level)


class WarnOnce:
    """For a warning that the program would otherwise get from several of its lines."""

    def __init__(self) -> None:
        self._said: set[str] = set()

    def __call__(self, message: str, key: str | None = None) -> None:
        if (key or message) not in self._said:
            self._said.add(key or message)
            warn(message)


def escaped(message: str) -> str:
    """Messages quote names and keys, which may hold anything."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in message)


def printable(name: object) -> str:
    """In quotes and escaped if it holds what a terminal would act on, such as a newline or an escape code."""
    text = str(name)
    return text if text.isprintable() else repr(text)


def suggestion(word: str, known: Iterable[str], most: int = 3, cutoff: float = 0.6) -> str:
    near = difflib.get_close_matches(word, list(known), n=most, cutoff=cutoff)
    return f" Did you mean {' or '.join(map(repr, near))}?" if near else ""


def listing(items: Sequence[object], most: int = 8) -> str:
    shown = ", ".join(map(printable, items[:most]))
    return shown if len(items) <= most else f"{shown} and {len(items) - most} more"


def size(count: float) -> str:
    if 0 < count < 10_000:
        return f"{count:.0f} bytes"
    return f"{count / 2**30:.2f} GiB" if count >= 1000 * 2**20 else f"{count / 2**20:.3g} MiB"


def rank_listing(ranks: Sequence[int]) -> str:
    return f"{'rank' if len(ranks) == 1 else 'ranks'} {listing(ranks, most=16)}"


def nonfinite_places(records: Sequence[tuple[str, int, int]]) -> str:
    """Takes names, ranks and micro-steps, earliest first."""
    name, rank, micro_step = records[0]
    text = f"{printable(name)} (rank {rank}, micro-step {micro_step})"
    if later := list(dict.fromkeys(record[0] for record in records))[1:]:
        text += f", then in {listing(later, most=2)}"
    if others := list(dict.fromkeys(record[1] for record in records))[1:]:
        text += f", and also on {rank_listing(others)}"
    return text
