"""The size of an update, whatever the optimizer, from a sample of each weight's elements before and after it."""

import math
from collections.abc import Hashable, Iterator, Sequence

import torch

from ..gradients.storage import Place
from ..gradients.window import Window
from ..reduction.layout import ShardLayout

MOST_ELEMENTS = 2048  # of one weight on one rank
_NEIGHBOURS = 4  # are taken together, since memory delivers them together


class UpdateMeter:
    """Owns the sample, and the positions that it is taken from."""

    def __init__(self, window: Window, layouts: Sequence[ShardLayout | None]) -> None:
        self._storage, self._comm = window.storage, window.comm
        chosen: dict[Hashable, dict[int, torch.Tensor]] = {}
        factors = [0.0] * len(layouts)
        for row, layout in enumerate(layouts):
            if layout and (place := self._storage.place_of(layout)).numel:
                positions = chosen.setdefault(place.holder, {})[row] = _positions(place, layout.numel)
                factors[row] = place.share * place.numel / len(positions)
        self._positions = {holder: torch.cat(list(rows.values())) for holder, rows in chosen.items()}
        sizes = [len(positions) for rows in chosen.values() for positions in rows.values()]
        device = self._comm.device
        sample = torch.empty(sum(sizes), dtype=torch.float32, device=device)
        self._by_holder = sample.split(list(map(len, self._positions.values())))
        by_row = dict(zip((row for rows in chosen.values() for row in rows), sample.split(sizes), strict=True))
        self._by_row = [by_row.get(row, sample[:0]) for row in range(len(layouts))]
        self._factors = torch.tensor(factors, dtype=torch.float64, device=device)

    def begin(self) -> None:
        """Before the update."""
        for sample, elements in zip(self._by_holder, self._elements(), strict=True):
            sample.copy_(elements)

    def finish(self) -> torch.Tensor:
        """A row for each layout, with this rank's share of the update's sum of squares."""
        for sample, elements in zip(self._by_holder, self._elements(), strict=True):
            sample.sub_(elements.to(sample.device))
        return (self._comm.kernels.squares(self._by_row, self._comm.device) * self._factors)[:, None]

    def _elements(self) -> Iterator[torch.Tensor]:
        for holder, positions in self._positions.items():
            weights = self._storage.updated_weights(holder).detach()
            self._positions[holder] = positions.to(weights.device)
            yield weights.index_select(0, self._positions[holder])


def _positions(place: Place, whole_numel: int) -> torch.Tensor:
    if place.numel <= MOST_ELEMENTS:
        return torch.arange(place.offset, place.offset + place.numel, device="cpu")
    stride = -(-place.numel * _NEIGHBOURS // MOST_ELEMENTS)
    while math.gcd(stride, whole_numel) > 1:  # or it would keep to a few columns
        stride += 1
    starts = torch.arange(0, place.numel - _NEIGHBOURS + 1, stride, device="cpu") + place.offset
    return (starts[:, None] + torch.arange(_NEIGHBOURS, device="cpu")).flatten()
