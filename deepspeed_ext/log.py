"""The package's logger, and the helpers that its messages share."""

import difflib
import logging
import os
import warnings
from collections.abc import Iterable, Sequence

logger = logging.getLogger("deepspeed_ext")


def announce(message: str) -> None:
    """Log, on the first rank only, something that holds for all ranks.

    Always a warning, because Python shows nothing less unless the program sets up logging.
    """
    if os.environ.get("RANK", "0") == "0":
        logger.warning("deepspeed_ext: %s", message)


def warn(message: str) -> None:
    """For what the user may want to mend. Python shows each text once."""
    warnings.warn(f"deepspeed_ext: {message}", stacklevel=2)


def suggestion(word: str, known: Iterable[str], most: int = 3, cutoff: float = 0.6) -> str:
    near = difflib.get_close_matches(word, list(known), n=most, cutoff=cutoff)
    return f" Did you mean {' or '.join(map(repr, near))}?" if near else ""


def listing(items: Sequence[object], most: int = 8) -> str:
    shown = ", ".join(map(str, items[:most]))
    return shown if len(items) <= most else f"{shown} and {len(items) - most} more"


def rank_listing(ranks: Sequence[int]) -> str:
    return f"{'rank' if len(ranks) == 1 else 'ranks'} {listing(ranks, most=16)}"
