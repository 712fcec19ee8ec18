"""The gradient noise scale: the batch size beyond which a larger batch stops paying.

A window's gradient G is the sum of independent pieces, one per rank and reduction, and piece j has the share w_j of
the B samples. With g the true gradient and s the trace of the per-sample covariance,

    E |G|^2           = |g|^2            + s / B
    E sum_j |G_j|^2   = |g|^2 sum_j w_j^2 + s / B

Two equations give |g|^2 and s, and the noise scale is s / |g|^2 (McCandlish et al., 2018). Each is smoothed before
dividing, because the ratio of two noisy estimates is biased.
"""

import itertools

import numpy
from numpy.typing import NDArray

SMOOTHING = 0.95  # per record
HEAVIEST = 2.5  # times the usual record. A spike counts no more, or it would set the estimate for fifty records.
Vector = NDArray[numpy.float64]


def sum_of_squared_shares(synced_at: list[int], ranks: Vector) -> Vector:
    """`synced_at` has the number of backward passes at each reduction."""
    total = max(synced_at[-1], 1)
    return sum(((stop - start) / total) ** 2 for start, stop in itertools.pairwise([0, *synced_at])) / ranks


class NoiseScale:
    def __init__(self, layer_of_param: list[str]) -> None:
        self.layers = list(dict.fromkeys(layer_of_param))
        position = {layer: i for i, layer in enumerate(self.layers)}
        self._layer_index = numpy.array([position[layer] for layer in layer_of_param], dtype=numpy.int64)
        self._signal, self._noise = numpy.zeros(len(self.layers)), numpy.zeros(len(self.layers))
        self._usual = 0.0  # sum of the pieces' squares

    def add(self, whole: Vector, pieces: Vector, shares: Vector, usable: NDArray[numpy.bool_], samples: float) -> None:
        """Takes each parameter's |G|^2, its sum of |G_j|^2 and its sum of w_j^2."""
        usable = usable & (shares > 0) & (shares < 1) & numpy.isfinite(whole) & numpy.isfinite(pieces)
        total = float(pieces[usable].sum())
        weight = min(HEAVIEST * self._usual / total, 1.0) if self._usual and total else 1.0
        self._usual += (1 - SMOOTHING if self._usual else 1.0) * (weight * total - self._usual)
        whole, pieces = weight * whole, weight * pieces
        signal = (whole[usable] - pieces[usable]) / (1 - shares[usable])
        for average, values in ((self._signal, signal), (self._noise, (whole[usable] - signal) * samples)):
            average *= SMOOTHING
            average += numpy.bincount(self._layer_index[usable], values, len(self.layers))

    def overall(self) -> float:
        return float(_ratio(self._noise.sum(keepdims=True), self._signal.sum(keepdims=True))[0])

    def by_layer(self) -> list[float]:
        return list(_ratio(self._noise, self._signal).tolist())


def _ratio(noise: Vector, signal: Vector) -> Vector:
    """NaN while the signal cannot be told from zero."""
    return numpy.divide(numpy.maximum(noise, 0), signal, out=numpy.full_like(noise, numpy.nan), where=signal > 0)
