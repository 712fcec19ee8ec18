"""Finds the parameters whose gradients vanish, explode or spike, and words the result."""

import warnings
from typing import NamedTuple

import numpy
from numpy.typing import NDArray

from ..log import listing, nonfinite_places, printable
from .history import History, Run
from .lines import Sample

DRIFT = 100  # between the medians of the first and the last tenth of the records
OUT_OF_LINE = 1e4  # between a parameter's last tenth and the median parameter's
SPIKE = 10  # above the medians of the records just before and just after
_NEIGHBOURS = 10
_SHOWN, _SAMPLES_SHOWN, _WIDEST = 10, 3, 100

Array = NDArray[numpy.float64]


class Finding(NamedTuple):
    severity: float
    name: str
    detail: str


def write_report(history: History) -> str:
    runs = history.runs
    parts = ["\n".join(notes)] if (notes := _skipped_lines(history)) else []
    for number, run in enumerate(runs, 1):
        title = f"=== Run {number} of {len(runs)}, lines {run.first_line} to {run.last_line} ===\n"
        parts.append(title * (len(runs) > 1) + _verdict(run))
    return ("\n\n" if len(runs) > 1 else "\n").join(parts)


def _skipped_lines(history: History) -> list[str]:
    notes = []
    if damaged := history.damaged:
        notes.append(f"Lines skipped because they were cut off or damaged: {damaged.count} ({damaged.first})")
    if newer := history.newer:
        notes.append(f"Lines skipped because a later release wrote them: {newer.count} ({newer.first})")
    return notes


def _verdict(run: Run) -> str:
    with warnings.catch_warnings(), numpy.errstate(all="ignore"):
        warnings.simplefilter("ignore", RuntimeWarning)  # of medians over nothing but NaN
        vanishing, exploding = _drifts(run)
        ratios = _spike_ratios(run.norms)
        sections = {"Vanishing": vanishing, "Exploding": exploding, "Spikes": _spikes(run, ratios)}
        if any(run.samples):
            sections["Samples at spikes"] = _samples_at_spikes(run, ratios)
    lines = _summary(run)
    for title, findings in sections.items():
        lines += ["", f"{title}: {len(findings) or 'none'}"]
        shown = sorted(findings, key=lambda finding: -finding.severity)[:_SHOWN]
        width = min(max((len(printable(finding.name)) for finding in shown), default=0), _WIDEST)
        lines += [f"  {printable(finding.name):{width}}  {finding.detail}" for finding in shown]
        if len(findings) > len(shown):
            lines.append(f"  and {len(findings) - len(shown)} milder ones")
    return "\n".join([*lines, "", _first_nonfinite(run)])


def _summary(run: Run) -> list[str]:
    steps = run.steps
    lines = [
        f"{_count(len(steps), 'record')} of {_count(len(run.names), 'parameter')}, steps {steps[0]} to {steps[-1]}"
    ]
    if len(norms := run.global_norms[numpy.isfinite(run.global_norms)]):
        lines.append(f"Global norm: {norms[0]:.3g} at first, {norms[-1]:.3g} at last, {norms.max():.3g} at most")
    if len(scales := run.noise_scales[numpy.isfinite(run.noise_scales)]):
        lines.append(f"Noise scale: {scales[-1]:.3g} samples; batches much larger than that gain little")
    if run.overflows:
        lines.append(f"Recorded updates that the fp16 loss scale skipped: {run.overflows}")
    if run.discarded:
        shown = listing([f"step {step} with norm {norm:.3g}" for step, norm in run.discarded.items()], most=3)
        lines.append(f"Updates that a step hook skipped: {len(run.discarded)} ({shown})")
    return lines


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _drifts(run: Run) -> tuple[list[Finding], list[Finding]]:
    norms = run.norms
    tenth = max(len(norms) // 10, 1)
    # A gradient may start at zero for good reason, as LoRA's first factor does.
    first = numpy.nanmedian(numpy.where(norms[:tenth] > 0, norms[:tenth], numpy.nan), axis=0)
    last = numpy.array([_median_of_last(column, tenth) for column in norms.T])
    typical = numpy.nanmedian(last[last > 0])
    healthy = SPIKE * numpy.nanmedian(first)  # one that only catches up with the others is not exploding
    vanishing, exploding = [], []
    for name, start, end in zip(run.names, first, last, strict=True):
        change = f"{start:.3g} -> {end:.3g}"
        contrast = f"{end:.3g}, against {typical:.3g} for the median parameter"
        if end == 0:
            vanishing.append(Finding(numpy.inf, name, change if start > 0 else "always zero: is it used?"))
        elif start / end >= DRIFT:
            vanishing.append(Finding(start / end, name, change))
        elif end / start >= DRIFT and end >= healthy:
            exploding.append(Finding(end / start, name, change))
        elif typical / end >= OUT_OF_LINE:
            vanishing.append(Finding(typical / end, name, contrast))
        elif end / typical >= OUT_OF_LINE:
            exploding.append(Finding(end / typical, name, contrast))
    return vanishing, exploding


def _median_of_last(column: Array, count: int) -> float:
    """Of finite values: a run that blew up ends in NaN."""
    return float(numpy.median(column[numpy.isfinite(column)][-count:]))


def _spike_ratios(norms: Array) -> Array:
    """Each norm over what is usual in its column at about that time."""
    if (count := len(norms)) < 3:
        return numpy.zeros_like(norms)
    # Medians of blocks stand in for a sliding median, which would take far longer.
    size = min(_NEIGHBOURS, max(count // 3, 1))
    starts = [min(start, count - size) for start in range(0, count, size)]
    blocks = numpy.stack([_middle(norms[start : start + size]) for start in starts])
    around = numpy.full_like(blocks, numpy.nan)
    around[1:] = blocks[:-1]
    around[:-1] = numpy.fmax(around[:-1], blocks[1:])
    around[0] = numpy.fmax(around[0], numpy.nanmin(norms[:2], axis=0))  # a run may well start high
    usual = numpy.fmax(around, blocks if size > 2 else numpy.nan).repeat(size, axis=0)[:count]
    return numpy.where((usual > 0) & numpy.isfinite(norms), norms / usual, 0)


def _spikes(run: Run, ratios: Array) -> list[Finding]:
    norms, findings = run.norms, []
    for column in numpy.flatnonzero(ratios.max(axis=0, initial=0) >= SPIKE):
        row, times = ratios[:, column].argmax(), (ratios[:, column] >= SPIKE).sum()
        detail = f"{norms[row, column]:.3g} at step {run.steps[row]}, {ratios[row, column]:.0f} times its usual norm"
        detail += f" ({times} spikes in all)" if times > 1 else ""
        findings.append(Finding(ratios[row, column], run.names[column], detail))
    return findings


def _samples_at_spikes(run: Run, ratios: Array) -> list[Finding]:
    """Also where only the largest sample spikes, as in a large batch, and at NaN and updates that a hook skipped."""
    largest = numpy.array([[samples[0].norm if samples else numpy.nan] for samples in run.samples])
    own_ratios = _spike_ratios(largest)[:, 0]
    severities = numpy.fmax(ratios.max(axis=1, initial=0), own_ratios)
    findings = []
    for step, samples, severity, ratio in zip(run.steps, run.samples, severities, own_ratios, strict=True):
        if samples and (severity >= SPIKE or step in run.nonfinite or step in run.discarded):
            first, *others = map(_describe, samples[:_SAMPLES_SHOWN])
            detail = first + f", {ratio:.0f} times the usual largest" * bool(ratio >= 2)
            detail += "".join(f"; {other}" for other in others)
            findings.append(Finding(numpy.inf if step in run.nonfinite else severity, f"step {step}", detail))
    return findings


def _describe(sample: Sample) -> str:
    norm = f"norm {sample.norm:.3g}" if numpy.isfinite(sample.norm) else "NaN or Inf"
    return f"rank {sample.rank}, micro-step {sample.micro_step}, row {sample.row}: {norm}"


def _middle(block: Array) -> Array:
    """`nanmedian` down the columns, but quick."""
    middle = numpy.maximum(numpy.isfinite(block).sum(axis=0) - 1, 0) // 2
    return numpy.take_along_axis(numpy.sort(block, axis=0), middle[None], axis=0)[0]


def _first_nonfinite(run: Run) -> str:
    if not run.nonfinite:
        return "NaN or Inf: none"
    step, places = next(iter(run.nonfinite.items()))
    return f"NaN or Inf: first at step {step}, in {nonfinite_places(places)}. Updates hit: {len(run.nonfinite)}."
