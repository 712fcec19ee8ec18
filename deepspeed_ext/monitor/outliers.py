"""What stands out against a run's own spread: spikes in time, and unusual samples.

Figures are compared as logarithms of their ratio to what is usual. A *score* counts robust standard deviations of that.
"""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy
from numpy.typing import NDArray

from .history import Run
from .lines import Sample

SPIKE_SCORE = 6.0  # for a figure of the whole run. One of many parameters must stand out further.
LEAST_SPIKE = 2.0  # times the usual level
_LEAST_SPREAD, _SHORT_RUNS_SPREAD = 0.05, 1.0  # the second is divided by the root of the number of records
_NEIGHBOURS = 10

Array = NDArray[numpy.floating[Any]]
Mask = NDArray[numpy.bool_]


class Spikes(NamedTuple):
    """A row for each record, and a column for each name."""

    names: list[str]
    values: Array
    ratios: Array
    scores: Array
    flagged: Mask


class Unusual(NamedTuple):
    """The ratios are to the median sample at about that time."""

    score: float
    step: int
    sample: Sample
    norm_ratio: float
    loss_ratio: float


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    with warnings.catch_warnings(), numpy.errstate(all="ignore"):
        warnings.simplefilter("ignore", RuntimeWarning)  # of medians over nothing but NaN
        yield


@quietly()
def relative_to_usual(norms: Array) -> Array:
    usual = _middle(numpy.where(norms > 0, norms, numpy.nan))
    return numpy.where(norms > 0, norms / usual, norms)


@quietly()
def find_spikes(run: Run) -> Spikes:
    largest = [
        max((each.norm for each in samples if each.norm is not None), default=numpy.nan) for samples in run.samples
    ]
    overall = {
        "the global norm": run.global_norms,
        "the loss": run.losses,
        "the largest sample's norm": numpy.array(largest),
    }
    values = numpy.column_stack([run.norms, *overall.values()])
    ratios = values / _usual_level(values)
    logs = numpy.where(ratios > 0, numpy.log(ratios), numpy.nan)
    least = max(_LEAST_SPREAD, _SHORT_RUNS_SPREAD / numpy.sqrt(len(values)) / 2)
    scores = numpy.nan_to_num(logs / numpy.fmax(spread(logs), least), nan=0, posinf=0, neginf=0)
    needed = numpy.full(values.shape[1], SPIKE_SCORE)
    needed[: len(run.names)] += numpy.log(max(len(run.names), 1)) / 2
    return Spikes([*run.names, *overall], values, ratios, scores, (scores >= needed) & (ratios >= LEAST_SPIKE))


@quietly()
def rank_samples(run: Run) -> list[Unusual]:
    """All recorded samples, the most unusual first."""
    places = [(row, sample) for row, samples in enumerate(run.samples) for sample in samples]
    if not places:
        return []
    rows = [row for row, _ in places]
    figures = numpy.array([[sample.norm, sample.loss] for _, sample in places], dtype=float)
    is_spoiled = [any(value != value for value in (sample.norm, sample.loss)) for _, sample in places]
    ratios = figures / _nearby(numpy.column_stack([run.median_sample_norms, run.median_sample_losses]))[rows]
    logs = numpy.log(numpy.where(ratios > 0, ratios, numpy.nan))
    if numpy.isnan(logs).all():  # older records have no medians
        logs = numpy.log(numpy.where(figures > 0, figures, numpy.nan))
    logs[:, 1] *= numpy.sqrt([sample.labelled for _, sample in places])  # a mean of few tokens strays further by chance
    scores = (logs - _middle(logs)) / numpy.fmax(spread(logs), _LEAST_SPREAD)
    totals = numpy.where(
        is_spoiled, numpy.inf, numpy.linalg.norm(numpy.nan_to_num(scores, posinf=0).clip(min=0), axis=1)
    )
    ranked = (
        Unusual(total, int(run.steps[row]), sample, *ratio)
        for total, (row, sample), ratio in zip(totals.tolist(), places, ratios.tolist(), strict=True)
    )
    return sorted(ranked, key=lambda each: -each.score)


def _nearby(values: Array) -> Array:
    """A sliding median. That of one small batch is mostly chance."""
    padded = numpy.pad(values, [(_NEIGHBOURS // 2,) * 2, (0, 0)], constant_values=numpy.nan)
    return _middle(numpy.moveaxis(numpy.lib.stride_tricks.sliding_window_view(padded, _NEIGHBOURS + 1, axis=0), 2, 0))


def _usual_level(values: Array) -> Array:
    """In each column, at about each time. Medians of blocks stand in for a sliding median, which takes far longer."""
    if (count := len(values)) < 3:
        return numpy.full_like(values, numpy.nan)
    size = min(_NEIGHBOURS, max(count // 3, 1))
    starts = [min(start, count - size) for start in range(0, count, size)]
    blocks = numpy.stack([_middle(values[start : start + size]) for start in starts])
    around = numpy.full_like(blocks, numpy.nan)
    around[1:] = blocks[:-1]
    around[:-1] = numpy.fmax(around[:-1], blocks[1:])
    around[0] = numpy.fmax(around[0], numpy.nanmin(values[:2], axis=0))  # a run may well start high
    usual = numpy.fmax(around, blocks if size > 2 else numpy.nan).repeat(size, axis=0)[:count]
    return numpy.where(usual > 0, usual, numpy.nan)


def spread(logs: Array) -> Array:
    """The standard deviation that the median deviation implies."""
    return 1.4826 * _middle(numpy.abs(logs - _middle(logs)))


def _middle(block: Array) -> Array:
    """`nanmedian` down the columns, but quick."""
    middle = numpy.maximum(numpy.isfinite(block).sum(axis=0) - 1, 0) // 2
    return numpy.take_along_axis(numpy.sort(block, axis=0), middle[None], axis=0)[0]
