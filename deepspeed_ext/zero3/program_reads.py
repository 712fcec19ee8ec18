"""Gathers an engine's lazy weights when the program uses them."""

from collections.abc import Callable

import torch

from .gatherer import ParamGatherer
from .lazy_weight import Provider
from .transport import plain_tensors
from .weight import CACHED, Weight


class ProgramReads(Provider):
    """A rank that reads alone is then served by whatever gathers the others are running."""

    def __init__(self, gatherer: ParamGatherer, is_in_pass: Callable[[], bool]) -> None:
        super().__init__()
        self._gatherer, self.is_in_pass = gatherer, is_in_pass  # type: ignore[method-assign]

    def publish(self) -> None:
        self._gatherer.transport.served.publish()

    def await_prefetches(self) -> None:
        self._gatherer.await_all()

    def _bring(self, weight: Weight, whole: torch.Tensor | None) -> None:
        each = self._gatherer.of[weight.param]
        with plain_tensors():
            self._gatherer.fetch([each]) if whole is None else self._gatherer.adopt(each, whole)
            if not each.bit & each.holds.mask:
                weight.cover()

    def _drop(self, weight: Weight) -> None:
        if weight.state is CACHED:
            self._gatherer.evict((each := self._gatherer.of[weight.param]).bit & ~each.holds.mask)
