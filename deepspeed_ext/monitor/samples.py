"""The samples with the largest gradient norms in a window."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import torch

from ..errors import DeepSpeedExtError
from ..gradients.window import Window
from ..log import warn
from ..per_sample.results import Findings, Samples

Block = Callable[[Callable[[Findings], None]], contextlib.AbstractContextManager[Samples]]


class SampleWatch:
    """Owns a per-sample block, which is open from the first forward pass of a recorded update until its record."""

    def __init__(self, count: int, window: Window) -> None:
        self._count, self._window = count, window
        self._block = contextlib.ExitStack()
        self._samples: Samples | None = None
        self._norms: dict[int, torch.Tensor] = {}  # by micro-step

    def open(self, block: Block) -> None:
        if self._samples is None:
            try:
                self._samples = self._block.enter_context(block(self._take))
            except DeepSpeedExtError as error:
                warn(f"the monitor names no samples. {error}")

    def close(self) -> None:
        self._block.close()
        self._samples, self._norms = None, {}

    def largest(self) -> list[dict[str, Any]]:
        """Over all ranks, which must all ask. A norm that is not finite is None, and comes first."""
        rank = torch.distributed.get_rank()
        own = [
            {"rank": rank, "micro_step": micro_step, "row": row, "norm": norm if math.isfinite(norm) else None}
            for micro_step, norms in self._norms.items()
            for row, norm in enumerate(norms.tolist())
        ]
        self.close()
        return self._top([each for part in self._window.comm.rank_sync.collect(self._top(own)) for each in part])

    def _top(self, samples: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return sorted(samples, key=lambda each: -math.inf if each["norm"] is None else -each["norm"])[: self._count]

    def _take(self, findings: Findings) -> None:
        """After a backward pass, which may have been another model's."""
        if self._samples is None or not (findings.passes or findings.problems):
            return
        micro_step = self._window.backwards - 1
        self._norms = {at: norms for at, norms in self._norms.items() if at < micro_step}  # or their window was dropped
        try:
            self._norms[micro_step] = self._samples.global_norm()
        except DeepSpeedExtError as error:
            warn(f"the monitor names no samples. {error}")
        findings.passes.clear()
        findings.problems.clear()
