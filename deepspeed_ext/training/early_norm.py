"""The norm for the program's own clipping, with no exchange and no pass that the update would not have needed.

Note [The early norm]
A collective needs an exchange before it, and the step needs one of its own. So once a program has clipped, the norm is
measured right after the exchange that ends the window's last backward pass. Clipping then needs no other rank, and the
step's exchange confirms that all have clipped. After an edit in between, which all ranks make, they meet anew.
"""

from collections.abc import Callable

import torch

from .._torch import version_of
from ..comm.ops import Vote
from ..gradients.grad_norm import GradNormResult, Measurement, NormMeter
from ..gradients.storage import InGrad
from ..gradients.window import Contents, Window
from ..ops.reference import SQUARES


class EarlyNorm:
    """Owns the measurement, and the state of the window that it belongs to. It is that window's `Closing`."""

    def __init__(
        self, window: Window, meter: NormMeter, is_wanted: Callable[[], bool], is_detailed: Callable[[], bool]
    ) -> None:
        self._window, self._reduced, self._meter = window, window.reducer.reduced, meter
        self._is_wanted, self._is_detailed = is_wanted, is_detailed
        self._changes: int | None = None
        self._measurement: Measurement | None = None  # none where `.grad` has the stores, and so any edit is unseen
        self._versions: list[int] = []

    def vote(self) -> Vote:
        self._changes = self._measurement = None
        return Vote.NONE if self._is_wanted() and not self._reduced.is_exposed else Vote.NO_EARLY_NORM

    def settle(self, votes: Vote) -> None:
        if Vote.NO_EARLY_NORM in votes:
            return
        self._changes = self._window.changes
        if self._window.storage.in_grad is not InGrad.ALL:
            self._measurement, self._versions = self._meter.start(self._is_detailed()), self._read_versions()

    def take(self) -> GradNormResult | None:
        """Returns None if the ranks must meet for a norm."""
        window = self._window
        window.take_back()
        changes, measurement, self._changes, self._measurement = self._changes, self._measurement, None, None
        if changes != window.changes or window.contents is not Contents.REDUCED:
            return None
        if measurement is None:
            return self._meter.measure_replica(self._is_detailed())
        return None if self._has_been_written(measurement) else measurement.result()

    def _has_been_written(self, measurement: Measurement) -> bool:
        """Past the engine. It goes by the values, because a rank that has only read must do as the others."""
        if not self._reduced.is_exposed and self._versions == self._read_versions():
            return False
        self._reduced.is_exposed = True
        self._reduced.hand_out()
        before, now = measurement.table[:, SQUARES], self._meter.own_table(detailed=False)[1][:, SQUARES]
        return before.shape != now.shape or not torch.allclose(before, now, rtol=1e-5, atol=0, equal_nan=True)

    def _read_versions(self) -> list[int]:
        return list(map(version_of, self._window.storage.stores.values()))
