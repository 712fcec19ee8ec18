"""Gives all ranks the same outcome from each step of a save or a load."""

from collections.abc import Callable, Iterable
from typing import Any

import torch.distributed as dist

from ..comm.agreement import agree_on_call
from ..comm.group import CommGroup
from ..comm.rank_sync import RankSync
from ..errors import ArgumentError, DeepSpeedExtError, UnsupportedError
from ..log import rank_listing

_KEPT_CLASSES = {kind.__name__: kind for kind in (ArgumentError, UnsupportedError)}


class Ranks:
    """All that `groups` connect, such as the data-parallel ranks and then those with the model's other parts."""

    def __init__(self, call: str, groups: Iterable[CommGroup | None], timeout: float | None) -> None:
        """Raises unless all of them make this `call`."""
        self._call, self._rank = call, dist.get_rank()
        self._syncs = list(dict.fromkeys(RankSync.of(group) for group in groups if group))
        for sync in self._syncs:
            agree_on_call(sync, timeout, call, lambda: (None, "", None))

    def collect(self, value: Any) -> list[Any]:
        """Every rank's JSON-like `value`, the first rank's first."""
        values = {self._rank: value}
        for sync in self._syncs:
            values = dict(pair for pairs in sync.collect(list(values.items())) for pair in pairs)
        return [values[rank] for rank in sorted(values)]

    def together(self, work: Callable[[], Any], consequence: str) -> list[Any]:
        """Runs `work`, which must not communicate. Returns every rank's result, or raises on all if it does on any."""
        result = error = None
        try:
            result = work()
        except Exception as caught:
            error = caught
        kind = type(error).__name__
        cause = str(error) if isinstance(error, DeepSpeedExtError) else f"{kind}: {error}"
        outcomes = self.collect([result, None if error is None else [self._rank, kind, cause]])
        if not (failures := [failure for _, failure in outcomes if failure]):
            return [result for result, _ in outcomes]
        _, kind, cause = failures[0]
        ranks = [rank for rank, _, other in failures if other == cause]
        if len(ranks) == len(outcomes) and error and not isinstance(error, DeepSpeedExtError):
            raise error  # such as the program's own, from a custom_load_fn
        message = f"{self._call}() failed on {rank_listing(ranks)}: {cause.rstrip('.')}. {consequence}"
        raise _KEPT_CLASSES.get(kind, DeepSpeedExtError)(message) from error
