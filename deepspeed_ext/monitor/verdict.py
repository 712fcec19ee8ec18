"""The likely causes of trouble in a run, each with its evidence. docs/monitor.md lists the rules."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy

from ..log import listing, nonfinite_places
from .history import Run
from .outliers import Array, Mask, Spikes, Unusual, find_spikes, quietly, rank_samples
from .rates import Course, Side, Trend, course_of, wrong_rate

FIRST_STEPS = 4  # in which a weight that starts at zero keeps the gradient from others, and the rate may be zero
DRIFT = 100  # between the medians of the first and the last tenth of the records
OUT_OF_LINE = 1e4  # between a parameter's gradient and those of most others
HARD_CLIP = 20  # the usual norm over the limit. Sound fine-tunings are often clipped at every step, but by less.
BAD_SCORE, BAD_LOSS, BAD_NORM = 4.5, 1.6, 8  # the last two in times the median sample's
_CAUGHT_UP = 10  # times the first norms of most parameters


class Cause(NamedTuple):
    title: str
    evidence: str
    names: Sequence[str] = ()
    samples: Sequence[Unusual] = ()


class Verdict(NamedTuple):
    causes: list[Cause]  # the likeliest first
    is_too_short: bool
    spikes: Spikes
    unusual: list[Unusual]


@quietly()
def judge(run: Run) -> Verdict:
    case = _Case(run)
    causes = list(case.causes() if case.rows.any() else [*case.nonfinite(), *case.bad_rows_and_spikes()])
    return Verdict(causes, not case.rows.any(), case.spikes, case.unusual)


def times(ratio: float) -> str:
    return f"{ratio:.{1 if ratio < 10 else 0}f} times" if ratio < 1e6 else f"{ratio:.2g} times"


class _Case:
    """Owns which parameters are accounted for, so that each is named under its first cause only."""

    def __init__(self, run: Run) -> None:
        self.run, self.spikes, self.unusual = run, find_spikes(run), rank_samples(run)
        is_finite = numpy.isfinite(run.global_norms)
        self.rows: Mask = is_finite & (run.steps - numpy.cumsum(~is_finite) > FIRST_STEPS)  # those that are judged
        self._norms, self._course = run.norms[self.rows], course_of(run.losses)
        self._tenth = max(len(self._norms) // 10, 5)  # a spike must not move its median
        self._late = numpy.flatnonzero(self.rows)[len(self._norms) // 2 :]
        self._unnamed = numpy.ones(len(run.names), bool)

    def causes(self) -> Iterator[Cause]:
        """A cause comes before what it can bring about."""
        usual = numpy.nanmedian(self._norms, axis=0)
        # The gradient of a bias before a softmax or a normalization is nothing but rounding.
        learning = (usual > 0) & (usual * OUT_OF_LINE > numpy.nanmedian(usual[usual > 0]))
        wrong = wrong_rate(self.run, self.rows, learning, self._course.trend)
        is_too_high = wrong is not None and wrong.is_too_high
        rate = [self._rate(*wrong)] if wrong else []
        yield from rate if is_too_high else ()
        yield from self.nonfinite()
        yield from self._no_rate()  # first, because LoRA's first factor gets no gradient until the second moves
        yield from self._no_gradient()
        yield from () if is_too_high else rate
        yield from self._no_movement(learning)
        yield from self._drifts()
        if not is_too_high:  # which makes any sample stand out
            yield from self.bad_rows_and_spikes()
        yield from self._clipping()

    def nonfinite(self) -> Iterator[Cause]:
        for step, places in list(self.run.nonfinite.items())[:1]:
            evidence = f"First at step {step}, in {nonfinite_places(places)}. Updates hit: {len(self.run.nonfinite)}."
            samples = [each for each in self.unusual if each.step == step and each.score == numpy.inf]
            yield Cause("NaN or Inf", evidence, samples=samples)
        run = self.run
        has_no_loss = numpy.isnan(run.losses) & numpy.isfinite(run.global_norms) & numpy.isfinite(run.rates).any(axis=1)
        if not run.nonfinite and has_no_loss.any() and numpy.isfinite(run.losses).any():  # some programs give none
            evidence = (
                "The loss is not finite, though the gradients are, as when no token of a micro-batch has a label. "
                f"The steps are {listing(run.steps[has_no_loss].tolist())}."
            )
            yield Cause("NaN or Inf", evidence)
        if run.overflows > max(len(run.steps) / 2, FIRST_STEPS):
            evidence = (
                f"The fp16 loss scale overflowed in {run.overflows} of {len(run.steps)} recorded updates. Lower "
                '"initial_scale_power", or use bf16.'
            )
            yield Cause("Most updates were skipped", evidence)

    def _claim(self, columns: Mask) -> list[str]:
        columns = columns & self._unnamed
        self._unnamed &= ~columns
        return [self.run.names[column] for column in numpy.flatnonzero(columns)]

    def _rate(self, is_too_high: bool, suspects: Side, others: Side | None) -> Cause:
        evidence = f"The rate of {_groups(suspects.groups)} averages {suspects.rate:.2g}"
        change = f"An update changes these weights by {suspects.update:.2g} of their norm"
        if others:
            factor = max(suspects.rate / others.rate, others.rate / suspects.rate)
            evidence += f", {times(factor)} {'above' if is_too_high else 'below'} that of {_groups(others.groups)}"
            change += f", and the others by {others.update:.2g}"
        title = f"The rate is too {'high' if is_too_high else 'low'}"
        return Cause(title, f"{evidence}. {change}.{_told(self._course)}", self._claim(suspects.columns))

    def _no_gradient(self) -> Iterator[Cause]:
        """One that is zero now and then is an expert, unless it stays so for half the run."""
        is_zero, count = self._norms == 0, len(self._norms)
        trailing = numpy.logical_and.accumulate(is_zero[::-1], axis=0).sum(axis=0)
        has_stopped = (trailing == is_zero.sum(axis=0)) & (trailing >= self._tenth)
        dead = has_stopped | (trailing >= max(count / 2, min(count, 5)))
        if names := self._claim(dead):
            since = self.run.steps[self.rows][count - trailing[dead].min()]
            when = f"from step {since} on" if (self.run.norms[:, dead] > 0).any() else "in every record"
            yield Cause("No gradient", f"It is zero {when}: they are unused, detached or frozen.", names)

    def _no_rate(self) -> Iterator[Cause]:
        run = self.run
        stopped = numpy.flatnonzero((run.rates[self._late] == 0).all(axis=0)).tolist()
        is_still: Mask = ~numpy.asarray(
            (run.updates[self._late] > 0).any(axis=0)
        )  # some optimizers choose their own rate
        is_in_group = numpy.isin(run.groups, stopped) if (run.groups >= 0).any() else bool(stopped)
        if names := self._claim(is_still & is_in_group):
            evidence = f"The rate of {_groups(stopped)} is 0 from step {run.steps[self._late[0]]} on, if not earlier."
            yield Cause("No movement", evidence, names)

    def _no_movement(self, learning: Mask) -> Iterator[Cause]:
        run, updates = self.run, self.run.updates[self._late]
        if (numpy.diff(run.rates[-2:], axis=0) > 0).any():  # early in a warm-up, a step may round to nothing
            return
        if names := self._claim(learning & (updates == 0).any(axis=0) & ~(updates > 0).any(axis=0)):
            evidence = (
                f"They get gradients, but no recorded update from step {run.steps[self._late[0]]} on has changed them. "
                "The optimizer leaves them out, or its steps are too small for their dtype."
            )
            yield Cause("No movement", evidence, names)

    def _drifts(self) -> Iterator[Cause]:
        positive = numpy.where(self._norms > 0, self._norms, numpy.nan)
        first, last = (numpy.nanmedian(part, axis=0) for part in (positive[: self._tenth], positive[-self._tenth :]))
        if not numpy.isfinite(last).any():
            return
        # Quartiles, because half of LoRA's gradients start far below the other half, and only catch up.
        low, high = numpy.nanquantile(last, [0.25, 0.75])
        rise = numpy.where(last >= _CAUGHT_UP * numpy.nanquantile(first, 0.75), last / first, 0)
        progress = self._course.first / self._course.last if self._course.trend is Trend.FELL else 1
        fall = first / last / max(progress, 1)  # gradients shrink with the loss
        is_bias = numpy.array([name.endswith("bias") for name in self.run.names])
        for title, drift, contrast, others in (
            ("Exploding gradients", rise, last / high, high),
            ("Vanishing gradients", fall, numpy.where(is_bias, 0, low / last), low),
        ):
            severity = numpy.nan_to_num(numpy.fmax(drift / DRIFT, contrast / OUT_OF_LINE)) * self._unnamed
            if names := self._claim(severity >= 1):
                worst = severity.argmax()
                course = f"{listing([self.run.names[worst]])} went from {first[worst]:.3g} to {last[worst]:.3g}"
                against = f", against {others:.3g} for others" * int(contrast[worst] >= OUT_OF_LINE)
                yield Cause(title, f"The gradient norm of {course}{against}.", names)

    def bad_rows_and_spikes(self) -> Iterator[Cause]:
        run, spikes = self.run, self.spikes
        needed = BAD_SCORE + max(numpy.log(max(len(self.unusual), 1) / 100), 0) / 2  # more samples stray further
        bad = [each for each in self.unusual if needed <= each.score < numpy.inf and self._is_far_out(each)]
        if bad:
            yield Cause("Bad rows", "These samples lie far outside the spread of the run's others.", samples=bad)
        overall = slice(len(run.names), len(run.names) + 2)  # the global norm and the loss
        ratios: Array = numpy.where(spikes.flagged[:, overall], spikes.ratios[:, overall], 0)
        ratios[~self.rows | numpy.isin(run.steps, [each.step for each in bad])] = 0
        if steps := run.steps[ratios.any(axis=1)].tolist():
            row, column = numpy.unravel_index(ratios.argmax(), ratios.shape)
            figure = f"{spikes.names[overall][column]} was {times(ratios[row, column])} its usual level"
            others = f" The steps are {listing(steps)}." * (len(steps) > 1)
            excess = numpy.nan_to_num(run.norms[row] * (1 - 1 / spikes.ratios[row, : len(run.names)]))
            main = spikes.flagged[row, : len(run.names)] & (excess >= excess.max(initial=0) / 3)
            yield Cause("Spikes", f"At step {run.steps[row]}, {figure}.{others}", self._claim(main))

    def _is_far_out(self, unusual: Unusual) -> bool:
        run, loss, norm = self.run, unusual.loss_ratio, unusual.norm_ratio
        if (row := numpy.searchsorted(run.steps, unusual.step)) <= FIRST_STEPS:  # when all samples may be far out
            loss = numpy.fmin(loss, numpy.divide(unusual.sample.loss or 0, run.median_sample_losses[row]))
            norm = numpy.fmin(norm, numpy.divide(unusual.sample.norm or 0, run.median_sample_norms[row]))
        return bool(loss >= BAD_LOSS or norm >= BAD_NORM)

    def _clipping(self) -> Iterator[Cause]:
        limits, norms = self.run.limits[self.rows], self.run.global_norms[self.rows]
        factors = numpy.where(limits > 0, norms / limits, 0)
        if (factors > 1).mean() >= 0.95 and (factor := float(numpy.median(factors))) >= HARD_CLIP:
            yield Cause(
                "Clipping at every step",
                f"The global norm is usually {numpy.median(norms):.3g}, {times(factor)} the limit of "
                f"{limits[-1]:.3g}. Raise the limit, or see whether the loss is a sum in place of a mean.",
            )


def _groups(numbers: list[int]) -> str:
    return f"group{'s' * (len(numbers) > 1)} {listing(numbers, most=4)}"


def _told(course: Course) -> str:
    if course.trend is Trend.FLAT:
        return " The loss has not clearly fallen." * bool(numpy.isfinite(course.first))
    return f" The loss {course.trend.name.lower()} from {course.first:.3g} to {course.last:.3g}."
