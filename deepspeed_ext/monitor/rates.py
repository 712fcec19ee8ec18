"""Judges the learning rates, by what the updates did to the weights and to the loss."""

import enum
import re
from typing import NamedTuple

import numpy

from .history import Run
from .outliers import Array, Mask, spread


class Trend(enum.Enum):
    """Of the loss. The value is the factor between two groups' rates that is taken for a mistake."""

    ROSE = 8
    FLAT = 25
    FELL = 60  # a new head may well get 50 times the rate of the rest


_LARGE_UPDATE = {Trend.ROSE: 3e-3, Trend.FLAT: 5e-2, Trend.FELL: numpy.inf}  # of a weight's norm
_USUAL_STEP = 3e-5  # of one element: what Adam makes of a rate of 1e-4
_STEP_PER_RATE = 0.3  # under Adam


class Course(NamedTuple):
    trend: Trend
    first: float
    last: float


class Side(NamedTuple):
    """The parameters on one side of the largest gap between the rates."""

    columns: Mask
    groups: list[int]
    rate: float  # the one next to the gap
    update: float  # over the weight's norm
    step: float  # of one element


class WrongRate(NamedTuple):
    is_too_high: bool
    suspects: Side
    others: Side | None


def course_of(losses: Array) -> Course:
    losses = losses[numpy.isfinite(losses)]
    if len(losses) < 6:
        return Course(Trend.FLAT, numpy.nan, numpy.nan)
    noise, count = float(spread(numpy.diff(losses))) / 2**0.5, max(len(losses) // 10, 3)
    first = min(float(numpy.median(losses[:count])), losses[0] + 2 * noise)  # it may blow up at the first update
    last = float(numpy.median(losses[-2 * count :]))
    margin = max(3 * noise / count**0.5, 0.1 * abs(first))
    return Course(
        Trend.ROSE if last > first + margin else Trend.FELL if last < first - margin else Trend.FLAT, first, last
    )


def wrong_rate(run: Run, rows: Mask, learning: Mask, trend: Trend) -> WrongRate | None:
    """`learning` are the parameters that get a gradient."""
    rates = numpy.nanmean(run.rates[rows], axis=0)
    updates = numpy.nanmedian(run.updates[rows], axis=0)
    changes = numpy.nanmedian(run.updates[rows] * run.weights[rows], axis=0)
    steps = changes / numpy.sqrt(run.numels)
    measured, groups, has_groups = learning & numpy.isfinite(updates), run.groups, bool((run.groups >= 0).any())

    def side(columns: Mask, numbers: list[int], rate: float) -> Side:
        # The lower quartile, because a weight that starts at zero grows by the same share at any rate.
        update, step = float(numpy.quantile(updates[columns], 0.25)), float(numpy.nanmedian(steps[columns]))
        step = step if numpy.isfinite(step) else rate * _STEP_PER_RATE
        return Side(columns | numpy.isin(groups, numbers), sorted(numbers), rate, update, step)

    in_use = [int(n) for n in numpy.argsort(rates) if rates[n] > 0 and (not has_groups or n in groups[measured])]
    if not in_use or not measured.any():
        return None
    gaps = rates[in_use[1:]] / rates[in_use[:-1]]  # between neighbours, so a decay from layer to layer has none
    if len(gaps) and gaps.max() >= trend.value:
        cut = int(gaps.argmax()) + 1
        numbers = in_use[:cut], in_use[cut:]
        if has_groups:
            slow, fast = (measured & numpy.isin(groups, each) for each in numbers)
        else:
            slow, fast = _guess_groups(run.names, measured, changes, updates, min(gaps.max() ** 0.5, 10))
        if slow.any() and fast.any():
            low, high = side(slow, numbers[0], rates[in_use[cut - 1]]), side(fast, numbers[1], rates[in_use[cut]])
            if high.step >= low.step * trend.value / 4:  # Muon's rate is large, and its steps are not
                is_too_high = trend is Trend.ROSE or _oddness(high, low) >= _oddness(low, high)
                return WrongRate(True, high, low) if is_too_high else WrongRate(False, low, high)
    everything = side(measured, in_use, rates[in_use[-1]])
    is_too_high = everything.update >= _LARGE_UPDATE[trend] and everything.step >= 3 * _USUAL_STEP
    return WrongRate(True, everything, None) if is_too_high else None


def _oddness(side: Side, other: Side) -> float:
    """Powers of ten from a usual step. The side with fewer parameters gets up to two more."""
    share = side.columns.sum() / (side.columns | other.columns).sum()
    return float(abs(numpy.log10(side.step / _USUAL_STEP)) + 2 * (1 - share))


def _guess_groups(names: list[str], columns: Mask, changes: Array, updates: Array, factor: float) -> tuple[Mask, Mask]:
    """The slow and the fast parameters, for a file that does not name their groups.

    A weight's change is compared with that of the same weight in other layers. If all of those are alike, a group holds
    one part of every layer. Then its update is compared with the median one, which only a matrix should match.
    """
    kinds = numpy.unique([re.sub(r"\d+", "", name) for name in names], return_inverse=True)[1]
    ratios = numpy.ones(len(names))
    for kind in numpy.flatnonzero(numpy.bincount(kinds[columns]) > 2):
        ratios[kinds == kind] = changes[kinds == kind] / numpy.nanmedian(changes[columns & (kinds == kind)])
    if not (abs(numpy.log(ratios[columns])) > numpy.log(factor)).any():
        columns = columns & numpy.array([not re.search("(?i)norm|ln_|bias|lora_B", name) for name in names])
        ratios = updates / numpy.median(updates[columns])
    slow, fast = columns & (ratios < 1 / factor), columns & (ratios > factor)
    return (slow, columns & ~slow) if slow.sum() > fast.sum() else (columns & ~fast, fast)
