"""Finds the parameters whose gradients vanish or explode, and words that with the spikes and the unusual samples."""

import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy

from ..log import escaped, listing, nonfinite_places, printable
from .history import History, Run
from .lines import Sample
from .outliers import Array, Spikes, Unusual, find_spikes, rank_samples

DRIFT = 100  # between the medians of the first and the last tenth of the records
OUT_OF_LINE = 1e4  # between a parameter's last tenth and the median parameter's
_CAUGHT_UP = 10  # times the median parameter's first norm
_SHOWN, _WIDEST = 10, 100

Decode = Callable[[Sequence[int]], str]


class Finding(NamedTuple):
    severity: float
    name: str
    detail: str


def write_report(history: History, decode: Decode | None = None) -> str:
    runs = history.runs
    parts = ["\n".join(notes)] if (notes := _skipped_lines(history)) else []
    for number, run in enumerate(runs, 1):
        title = f"=== Run {number} of {len(runs)}, lines {run.first_line} to {run.last_line} ===\n"
        parts.append(title * (len(runs) > 1) + _verdict(run, decode))
    return ("\n\n" if len(runs) > 1 else "\n").join(parts)


def _skipped_lines(history: History) -> list[str]:
    notes = []
    if damaged := history.damaged:
        notes.append(f"Lines skipped because they were cut off or damaged: {damaged.count} ({damaged.first})")
    if newer := history.newer:
        notes.append(f"Lines skipped because a later release wrote them: {newer.count} ({newer.first})")
    return notes


def _verdict(run: Run, decode: Decode | None) -> str:
    with warnings.catch_warnings(), numpy.errstate(all="ignore"):
        warnings.simplefilter("ignore", RuntimeWarning)  # of medians over nothing but NaN
        vanishing, exploding = _drifts(run)
    spikes, unusual = find_spikes(run), rank_samples(run)
    sections = {"Vanishing": vanishing, "Exploding": exploding, "Spikes": _spikes(run, spikes)}
    if unusual:
        sections["Samples at spikes"] = _samples_at_spikes(run, spikes, unusual)
    lines = _summary(run)
    for title, findings in sections.items():
        lines += ["", f"{title}: {len(findings) or 'none'}"]
        shown = sorted(findings, key=lambda finding: -finding.severity)[:_SHOWN]
        width = min(max((len(printable(finding.name)) for finding in shown), default=0), _WIDEST)
        lines += [f"  {printable(finding.name):{width}}  {finding.detail}" for finding in shown]
        if len(findings) > len(shown):
            lines.append(f"  and {len(findings) - len(shown)} milder ones")
    if unusual:
        lines += ["", "Most unusual samples:", *_listed(unusual[:_SHOWN], decode)]
    return "\n".join([*lines, "", _first_nonfinite(run)])


def _summary(run: Run) -> list[str]:
    steps = run.steps
    lines = [
        f"{_count(len(steps), 'record')} of {_count(len(run.names), 'parameter')}, steps {steps[0]} to {steps[-1]}"
    ]
    if len(losses := run.losses[numpy.isfinite(run.losses)]):
        lines.append(f"Loss: {losses[0]:.3g} at first, {losses[-1]:.3g} at last, {losses.max():.3g} at most")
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
    healthy = _CAUGHT_UP * numpy.nanmedian(first)  # one that only catches up with the others is not exploding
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


def _spikes(run: Run, spikes: Spikes) -> list[Finding]:
    """One for each step, under the name of the figure that stands out most."""
    findings = []
    for row in numpy.flatnonzero(spikes.flagged.any(axis=1)):
        column, count = numpy.where(spikes.flagged[row], spikes.scores[row], 0).argmax(), spikes.flagged[row].sum()
        value, ratio = spikes.values[row, column], spikes.ratios[row, column]
        detail = f"{value:.3g} at step {run.steps[row]}, {_times(ratio)} its usual level"
        detail += f", with {count - 1} more" * int(count > 1)
        findings.append(Finding(spikes.scores[row, column], spikes.names[column], detail))
    return findings


def _samples_at_spikes(run: Run, spikes: Spikes, unusual: list[Unusual]) -> list[Finding]:
    """Also at NaN, and at updates that a hook skipped."""
    steps = {*run.steps[spikes.flagged.any(axis=1)].tolist(), *run.nonfinite, *run.discarded}
    first = {each.step: each for each in reversed(unusual) if each.step in steps}
    return [Finding(each.score, f"step {step}", _describe(each)) for step, each in first.items()]


def _listed(unusual: list[Unusual], decode: Decode | None) -> list[str]:
    lines = []
    for each in unusual:
        lines.append(f"  step {each.step}, {_describe(each)}")
        if each.sample.tokens and decode is not None:
            lines.append(f'      "{_quoted(each.sample, decode)}"')
    if decode is None and any(each.sample.tokens for each in unusual):
        lines.append("  Add --tokenizer NAME to see their text.")
    elif decode is not None and not any(each.sample.tokens for each in unusual):
        lines.append('  The records have no tokens to quote. Set "sample_tokens" in the monitor\'s config.')
    return lines


def _describe(unusual: Unusual) -> str:
    sample, figures = unusual.sample, []
    for name, value, ratio in (("loss", sample.loss, unusual.loss_ratio), ("norm", sample.norm, unusual.norm_ratio)):
        if value is not None and numpy.isfinite(value):
            figures.append(f"{name} {value:.3g}" + f" ({_times(ratio)} the median)" * bool(numpy.isfinite(ratio)))
        elif value is not None:
            figures.append("NaN or Inf")
    document = "" if sample.document is None else f", document {sample.document}"
    place = f"rank {sample.rank}, micro-step {sample.micro_step}, row {sample.row}{document}"
    return f"{place}: {', '.join(dict.fromkeys(figures))}"


def _times(ratio: float) -> str:
    return f"{ratio:.{1 if ratio < 10 else 0}f} times"


def _quoted(sample: Sample, decode: Decode) -> str:
    text = decode(sample.tokens)
    if sample.worst is not None:  # a token by itself may lose its space, or be part of a letter
        start, stop = (len(decode(sample.tokens[:end]).rstrip("\ufffd")) for end in (sample.worst, sample.worst + 1))
        text = f"{text[:start]}>>{text[start : max(stop, start + 1)]}<<{text[max(stop, start + 1) :]}"
    return escaped(text.replace("\\", "\\\\").replace('"', '\\"'))


def _first_nonfinite(run: Run) -> str:
    if not run.nonfinite:
        return "NaN or Inf: none"
    step, places = next(iter(run.nonfinite.items()))
    return f"NaN or Inf: first at step {step}, in {nonfinite_places(places)}. Updates hit: {len(run.nonfinite)}."
