"""Words a run's verdict, and after it the run's figures, its spikes and its most unusual samples."""

import collections
import re
import textwrap
from collections.abc import Callable, Sequence

import numpy

from ..log import escaped, listing, printable, size
from .history import History, Run
from .lines import Sample
from .outliers import Spikes, Unusual
from .records import MEMORY_KINDS, PLACES
from .verdict import FIRST_STEPS, Cause, Verdict, judge, times

_SHOWN = 10
_WRAPPER = textwrap.TextWrapper(116, "   ", "   ", break_long_words=False, break_on_hyphens=False)

Decode = Callable[[Sequence[int]], str]


def write_report(history: History, decode: Decode | None = None) -> str:
    runs, parts = history.runs, []
    for number, run in enumerate(runs, 1):
        title = f"=== Run {number} of {len(runs)}, lines {run.first_line} to {run.last_line} ===\n"
        sections = filter(None, _sections(run, judge(run), decode))
        parts.append(title * (len(runs) > 1) + "\n\n".join(map("\n".join, sections)))
    if damaged := history.damaged:
        parts.append(f"Lines skipped because they were cut off or damaged: {damaged.count} ({damaged.first})")
    if newer := history.newer:
        parts.append(f"Lines skipped because a later release wrote them: {newer.count} ({newer.first})")
    return "\n\n".join(parts)


def _sections(run: Run, verdict: Verdict, decode: Decode | None) -> list[list[str]]:
    causes = verdict.causes
    opening = [f"Verdict: {_count(len(causes), 'likely cause') if causes else 'nothing stands out'}."]
    if verdict.is_too_short:
        opening[0] += f" The first {FIRST_STEPS} updates are judged only for NaN and bad rows."
    for number, cause in enumerate(causes, 1):
        opening += ["", *_worded(number, cause, run, decode)]
    sections, quoted = [opening, _summary(run) + _resources(run)], [each for cause in causes for each in cause.samples]
    if all(cause.title in ("Bad rows", "Spikes", "NaN or Inf") for cause in causes):  # others explain what follows
        rest = [each for each in verdict.unusual[:_SHOWN] if each not in quoted[:_SHOWN]]
        title = f"The {'next ' * bool(quoted)}most unusual samples, which a clean run could have too:"
        sections += [_spikes(run, verdict), [title, *_listed(rest, decode, "  ")] if rest else []]
        quoted += rest
    if decode is None and any(each.sample.tokens for each in quoted):
        sections.append(["Add --tokenizer NAME to see the samples' text."])
    elif decode is not None and not any(each.sample.tokens for each in verdict.unusual):
        sections.append(['The records have no tokens to quote. Set "samples" and "sample_tokens" for the monitor.'])
    return sections


def _worded(number: int, cause: Cause, run: Run, decode: Decode | None) -> list[str]:
    title, texts = f"{number}. {cause.title}", [cause.evidence]
    if cause.names:
        title += f", in {len(cause.names)} of {_count(len(run.names), 'parameter')}"
        texts.insert(0, listing(_patterns(cause.names, run.names), most=6))
    lines = [title, *(line for text in texts for line in _WRAPPER.wrap(text))]
    lines += _listed(cause.samples[:_SHOWN], decode, "   ")
    return lines + [f"   and {len(cause.samples) - _SHOWN} more"] * (len(cause.samples) > _SHOWN)


def _patterns(names: Sequence[str], everything: list[str]) -> list[str]:
    """Few globs that match just these names: whole modules, or the same part of every numbered one."""

    def globs(name: str) -> list[str]:
        forms = (form.split(".", 30) for form in (name, re.sub(r"(?<![^.])\d+(?![^.])", "*", name)))
        return [".".join([*parts[:end], "*"][: len(parts)]) for parts in forms for end in range(len(parts) + 1)]

    chosen, matched = (
        collections.Counter(glob for name in each for glob in set(globs(name))) for each in (names, everything)
    )
    widest = (max(globs(name), key=lambda glob: chosen[glob] * (chosen[glob] == matched[glob])) for name in names)
    return list(dict.fromkeys(g if chosen[g] == matched[g] > 1 else n for n, g in zip(names, widest, strict=True)))


def _summary(run: Run) -> list[str]:
    steps = run.steps
    lines = [
        f"{_count(len(steps), 'record')} of {_count(len(run.names), 'parameter')}, steps {steps[0]} to {steps[-1]}"
    ]
    for name, values in (("Loss", run.losses), ("Global norm", run.global_norms)):
        if len(values := values[numpy.isfinite(values)]):
            lines.append(f"{name}: {values[0]:.3g} at first, {values[-1]:.3g} at last, {values.max():.3g} at most")
    if clipped := ((run.limits > 0) & (run.global_norms > run.limits)).sum():
        lines.append(f"Clipped: {clipped} of {len(steps)} recorded updates, at {run.limits[run.limits > 0][-1]:.3g}")
    if len(scales := run.noise_scales[numpy.isfinite(run.noise_scales)]):
        lines.append(f"Noise scale: {scales[-1]:.3g} samples; batches much larger than that gain little")
    if run.overflows:
        lines.append(f"Recorded updates that the fp16 loss scale skipped: {run.overflows}")
    if run.discarded:
        shown = listing([f"step {step} with norm {norm:.3g}" for step, norm in run.discarded.items()], most=3)
        lines.append(f"Updates that a step hook skipped: {len(run.discarded)} ({shown})")
    return lines


def _resources(run: Run) -> list[str]:
    lines, table = [], numpy.column_stack(list(run.seconds.values()))
    table = table[numpy.isfinite(table).all(axis=1)]
    seconds = numpy.median(table.clip(max=1e12), axis=0) if len(table) else numpy.zeros(0)
    if total := seconds.sum():
        shares = (f"{phase} {each:.3g} ({each / total:.0%})" for phase, each in zip(run.seconds, seconds, strict=True))
        lines.append(f"Seconds per update: {total:.3g}, of which {', '.join(shares)}")
    for place in PLACES:
        held = run.memory.get(place, {})
        if parts := [f"{kind} {size(held[kind])}" for kind in MEMORY_KINDS if held.get(kind, 0) > 0]:
            lines.append(f"{place.capitalize()} memory on the fullest rank: {', '.join(parts)}")
    return lines


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _spikes(run: Run, verdict: Verdict) -> list[str]:
    """One line for each step, and one for its most unusual sample. An update that a hook skipped gets that too."""
    spikes, samples = verdict.spikes, {each.step: each for each in reversed(verdict.unusual)}
    scores = numpy.where(spikes.flagged, spikes.scores, 0)
    rows = sorted(numpy.flatnonzero(scores.any(axis=1)), key=lambda row: -scores[row].max())
    found = {int(run.steps[row]): _spike(spikes, int(row), int(scores[row].argmax())) for row in rows}
    found |= {step: "skipped by a step hook" for step in run.discarded if step in samples and step not in found}
    lines = [f"Spikes: {len(found)}"] if found else []
    for step, text in list(found.items())[:_SHOWN]:
        lines.append(f"  step {step}, {text}")
        lines += [f"      {_describe(samples[step])}"] if step in samples else []
    return lines + [f"  and {len(found) - _SHOWN} milder ones"] * (len(found) > _SHOWN)


def _spike(spikes: Spikes, row: int, column: int) -> str:
    value, ratio, others = spikes.values[row, column], spikes.ratios[row, column], int(spikes.flagged[row].sum()) - 1
    more = f", with {others} more" * (others > 0)
    return f"{printable(spikes.names[column])}: {value:.3g}, {times(ratio)} its usual level{more}"


def _listed(unusual: Sequence[Unusual], decode: Decode | None, indent: str) -> list[str]:
    lines = []
    for each in unusual:
        lines.append(f"{indent}step {each.step}, {_describe(each)}")
        if decode is not None and (sample := each.sample).tokens:
            if sample.input_tokens:
                lines.append(f"{indent}    input:  {_quoted(decode(sample.input_tokens))}")
            lines.append(f"{indent}    {'target: ' * bool(sample.input_tokens)}{_quoted(_marked(sample, decode))}")
    return lines


def _describe(unusual: Unusual) -> str:
    sample, figures = unusual.sample, []
    for name, value, ratio in (("loss", sample.loss, unusual.loss_ratio), ("norm", sample.norm, unusual.norm_ratio)):
        if value is not None and numpy.isfinite(value):
            figures.append(f"{name} {value:.3g}" + f" ({times(ratio)} the median)" * bool(numpy.isfinite(ratio)))
        elif value is not None:
            figures.append("NaN or Inf")
    document = "" if sample.document is None else f", document {sample.document}"
    place = f"rank {sample.rank}, micro-step {sample.micro_step}, row {sample.row}{document}"
    return f"{place}: {', '.join(dict.fromkeys(figures))}"


def _marked(sample: Sample, decode: Decode) -> str:
    text = decode(sample.tokens)
    if sample.worst is None:
        return text
    # A token by itself may lose its space, or be part of a letter.
    start, stop = (len(decode(sample.tokens[:end]).rstrip("\ufffd")) for end in (sample.worst, sample.worst + 1))
    return f"{text[:start]}>>{text[start : max(stop, start + 1)]}<<{text[max(stop, start + 1) :]}"


def _quoted(text: str) -> str:
    return '"' + escaped(text.replace("\\", "\\\\").replace('"', '\\"')) + '"'
