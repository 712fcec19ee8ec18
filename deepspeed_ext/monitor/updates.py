"""The size of an update, whatever the optimizer, from a sample of each weight's elements before and after it."""

import math
from collections.abc import Sequence

import torch

from ..gradients.statistics import measure
from ..gradients.window import Window
from ..reduction.layout import ShardLayout

MOST_ELEMENTS = 8192  # of one weight on one rank


class UpdateMeter:
    """Owns the samples from before the update."""

    def __init__(self, window: Window, layouts: Sequence[ShardLayout | None]) -> None:
        self._window, self._layouts = window, layouts
        self._before, self._sizes, self._factors = self._sample()

    @torch.no_grad()
    def squares(self) -> torch.Tensor:
        """A row for each layout, with this rank's share of the update's sum of squares."""
        changes = self._sample()[0].sub_(self._before)
        squares = measure(list(changes.split(self._sizes)), self._window.comm, detailed=False)
        return squares * torch.tensor(self._factors, dtype=squares.dtype, device=squares.device)[:, None]

    @torch.no_grad()
    def _sample(self) -> tuple[torch.Tensor, list[int], list[float]]:
        samples, factors, device = [], [], self._window.comm.device
        for layout in self._layouts:
            elements, share = (
                self._window.storage.updated_weights(layout) if layout else (torch.empty(0, device=device), 0.0)
            )
            if layout and (count := elements.numel()) > MOST_ELEMENTS:
                stride = -(-count // MOST_ELEMENTS)
                while math.gcd(stride, layout.numel) > 1:  # or it would keep to a few columns
                    stride += 1
                elements = elements[::stride].clone()  # a partition from disk is not kept
                share *= count / elements.numel()
            samples.append(elements)
            factors.append(share)
        if len({sample.device for sample in samples}) > 1:
            samples = [sample.to(device) for sample in samples]
        return torch.cat(samples).float(), [sample.numel() for sample in samples], factors
