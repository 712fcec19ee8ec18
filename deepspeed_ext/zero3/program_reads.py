"""Gathers an engine's lazy weights when the program uses them."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..lazy import end_loans, threads
from .gatherer import ParamGatherer
from .lazy_weight import Provider
from .transport import plain_tensors
from .weight import CACHED, Weight, weights_in
from .zero_param import mask_of


class ProgramReads(Provider):
    """A rank that reads alone is then served by whatever gathers the others are running."""

    def __init__(self, gatherer: ParamGatherer, is_in_pass: Callable[[], bool], most_kept: int) -> None:
        super().__init__()
        self._fits = gatherer.sets.of(gatherer.fetched).numel <= most_kept
        self._gatherer, self.is_in_pass = gatherer, is_in_pass  # type: ignore[method-assign]

    def publish(self) -> None:
        self._gatherer.transport.served.publish()

    def await_prefetches(self) -> None:
        self._gatherer.await_all()

    @contextlib.contextmanager
    def keeping_whole(self, params: list[Any]) -> Iterator[None]:
        gatherer = self._gatherer
        if not self._fits or self.is_in_pass():
            yield
            return
        threads.claim()
        end_loans()
        mask = mask_of(filter(None, map(gatherer.of.get, params))) & gatherer.fetched
        gatherer.holds.add(mask)
        try:
            gatherer.fetch(gatherer.sets.of(mask).params)
            yield
        finally:
            gatherer.holds.remove(mask)
            gatherer.evict(mask & ~gatherer.holds.mask)

    def _bring(self, weight: Weight, whole: torch.Tensor | None) -> None:
        each = self._gatherer.of[weight.param]
        with plain_tensors():
            self._gatherer.fetch([each]) if whole is None else self._gatherer.adopt(each, whole)
            if not each.bit & each.holds.mask:
                weight.cover()

    def _drop(self, weight: Weight) -> None:
        if weight.state is CACHED:
            self._gatherer.evict((each := self._gatherer.of[weight.param]).bit & ~each.holds.mask)


def keeping_whole(params: list[Any]) -> contextlib.AbstractContextManager[None]:
    """Around many forward passes in a row. It does nothing unless an engine has these, and its limits leave room."""
    reads = next(filter(None, (weight.access.engines_provider for weight in weights_in(params))), None)
    return contextlib.nullcontext() if reads is None else reads.keeping_whole(params)
