"""Reads a monitor file back into arrays, run by run."""

import functools
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy
from numpy.typing import NDArray

from ..errors import ArgumentError
from .lines import DamagedLine, Line, OtherVersion, Overall, Parameter, Sample, parse_line
from .records import PHASES, VERSION

LONGEST_LINE = 1 << 27  # bytes; a record of 100,000 parameters takes about half
MOST_CELLS = 500_000_000  # records times parameters, in one run
MOST_RUNS = 1000
NOISE_RECORDS = 20  # a noise scale from fewer is mostly chance
_LINES_TO_TELL = 20  # a file with no record among its first lines is not ours


@dataclass
class Run:
    """One engine's training, with its resumptions. Missing and non-finite figures are NaN."""

    first_line: int
    last_line: int
    steps: NDArray[numpy.int64]
    names: list[str]  # in the model's order
    norms: NDArray[numpy.float64]  # a row per step, a column per name
    updates: NDArray[numpy.float32]  # likewise, over the weight's norm. NaN where the update was skipped.
    weights: NDArray[numpy.float32]  # likewise, their norms
    groups: NDArray[numpy.int64]  # the optimizer's, for each name, or -1
    numels: NDArray[numpy.float64]
    global_norms: NDArray[numpy.float64]
    noise_scales: NDArray[numpy.float64]
    nonfinite: dict[int, list[tuple[str, int, int]]]  # by step, leaving out routine overflows of the loss scale
    overflows: int
    discarded: dict[int, Any]  # the global norm by step
    samples: list[list[Sample]]  # for each step
    median_sample_norms: NDArray[numpy.float64]
    median_sample_losses: NDArray[numpy.float64]
    losses: NDArray[numpy.float64]
    rates: NDArray[numpy.float64]  # a column per group
    limits: NDArray[numpy.float64]  # of clipping
    seconds: dict[str, NDArray[numpy.float64]]  # per update, by phase
    memory: dict[str, dict[str, Any]]  # the last record's, by place and kind
    dtype: str


@dataclass
class Skipped:
    count: int = 0
    first: str = ""

    def __bool__(self) -> bool:
        return self.count > 0

    def add(self, number: int, cause: DamagedLine) -> None:
        self.count += 1
        self.first = self.first or f"line {number}: {cause}"


@dataclass
class History:
    runs: list[Run] = field(default_factory=list)  # in the order in which they ended
    damaged: Skipped = field(default_factory=Skipped)
    newer: Skipped = field(default_factory=Skipped)


class _Stretch:
    """The lines that one engine wrote."""

    def __init__(self, number: int, line: Line) -> None:
        self.first_line = self.last_line = number
        self.start = line.overall.start if line.overall.run is not None else 0
        self.lines: list[Line] = []
        self.parameters: dict[str, Parameter] = {}
        self._groups = 0
        self.names: dict[str, None] = {}

    def add(self, number: int, line: Line) -> None:
        if self.lines and line.names == self.lines[-1].names:
            line.names = self.lines[-1].names  # one list for all
        else:
            self.names.update(dict.fromkeys(line.names))
        step, start = line.overall.step, line.overall.start
        has_loaded = bool(self.lines) and start != self._last.start
        self._rewind(min(start, step - 1) if has_loaded else step - 1)
        self.parameters |= line.overall.parameters
        self._groups = max(self._groups, len(line.overall.lr))
        self.lines.append(line)
        self.last_line = number
        self._check_size()

    def resume_with(self, later: "_Stretch") -> None:
        self._rewind(min(later.start, later.lines[0].overall.step - 1))
        self.lines += later.lines
        self.names |= later.names
        self.parameters |= later.parameters
        self._groups = max(self._groups, later._groups)
        self.last_line = later.last_line
        self._check_size()

    def has_trained(self, step: int) -> bool:
        return self.start < step < self._last.step + self._last.every

    @property
    def _last(self) -> Overall:
        return self.lines[-1].overall

    def _rewind(self, step: int) -> None:
        while self.lines and self._last.step > step:
            self.lines.pop()

    def _check_size(self) -> None:
        if len(self.lines) * max(len(self.names), self._groups) > MOST_CELLS:
            raise _over_limit(self.last_line, f"a run has more than {MOST_CELLS:,} norms")


def read_history(path: str | os.PathLike[str]) -> History:
    history = History()
    stretches: dict[str | None, _Stretch] = {}
    try:
        for number, line in _lines(path, history):
            if (run := line.overall.run) not in stretches:
                if len(stretches) == MOST_RUNS:
                    raise _over_limit(number, f"there are more than {MOST_RUNS:,} runs")
                stretches[run] = _Stretch(number, line)
            stretches[run].add(number, line)
        history.runs = [_run_of(stretch) for stretch in _joined(list(stretches.values()))]
    except OSError as error:
        raise ArgumentError(f"Cannot read {path}: {error.strerror}.") from error
    except ArgumentError as error:
        raise ArgumentError(f"Cannot read {path}: {error}") from None
    if history.runs:
        return history
    if history.newer:
        place, _, version = history.newer.first.partition(": ")
        raise ArgumentError(f"{path} has records of {version} ({place}), and this release reads version {VERSION}.")
    raise ArgumentError(
        f"{path} holds no records of the deepspeed_ext monitor: {history.damaged.first or 'it is empty'}."
    )


def _lines(path: str | os.PathLike[str], history: History) -> Iterator[tuple[int, Line]]:
    has_records = False
    with open(path, "rb", buffering=1 << 20) as file:
        for number, data in enumerate(iter(functools.partial(file.readline, LONGEST_LINE + 1), b""), 1):
            if len(data) > LONGEST_LINE:
                raise ArgumentError(f"line {number} is longer than the limit of {LONGEST_LINE >> 20} MiB.")
            if data.isspace():
                continue
            try:
                line = parse_line(data)
            except DamagedLine as cause:
                (history.newer if isinstance(cause, OtherVersion) else history.damaged).add(number, cause)
                if history.damaged.count == _LINES_TO_TELL and not has_records:
                    return
            else:
                has_records = True
                yield number, line


def _over_limit(number: int, what: str) -> ArgumentError:
    return ArgumentError(f"by line {number} {what}, which is the limit. Report on a part of the file.")


def _joined(stretches: list[_Stretch]) -> list[_Stretch]:
    runs: list[_Stretch] = []
    for stretch in stretches:
        if earlier := _resumed_by(stretch, runs):
            earlier.resume_with(stretch)
        else:
            runs.append(stretch)
    return sorted(runs, key=lambda run: run.last_line)


def _resumed_by(later: _Stretch, runs: list[_Stretch]) -> _Stretch | None:
    """Checkpoints do not name their run. So it is the last one that fits, unless another ran at the same time."""
    ended = [run for run in runs if run.last_line < later.first_line and run.has_trained(later.start)]
    fitting = [run for run in ended if run.names == later.names]
    fitting = fitting or [run for run in ended if not run.names.keys().isdisjoint(later.names)]
    fitting.sort(key=lambda run: run.last_line)
    is_clear = len(fitting) == 1 or (len(fitting) > 1 and fitting[-2].last_line < fitting[-1].first_line)
    return fitting[-1] if is_clear else None


def _run_of(stretch: _Stretch) -> Run:
    lines, records = stretch.lines, [line.overall for line in stretch.lines]
    listed = {id(line.names): line.names for line in lines}
    names = _in_the_models_order(list(dict.fromkeys(name for each in listed.values() for name in each)))
    columns = {name: column for column, name in enumerate(names)}
    places = {key: numpy.array([columns[name] for name in each], int) for key, each in listed.items()}

    def table(field: str) -> Any:
        values = numpy.full((len(lines), len(names)), numpy.nan, getattr(lines[0], field).dtype)
        for row, line in zip(values, lines, strict=True):
            row[places[id(line.names)]] = getattr(line, field)
        return values

    def series(field: str) -> Any:
        return numpy.array([getattr(record, field) for record in records])

    updates, noise_scales = table("updates"), series("noise_scale")
    updates[series("skipped") | series("loss_scale_overflow") | numpy.isnan(series("global_norm"))] = numpy.nan
    noise_scales[: NOISE_RECORDS - 1] = numpy.nan
    groups = max(len(record.lr) for record in records)
    rates = numpy.array([record.lr + [numpy.nan] * (groups - len(record.lr)) for record in records])
    known = [stretch.parameters.get(name) for name in names]
    return Run(
        first_line=stretch.first_line,
        last_line=stretch.last_line,
        steps=series("step"),
        names=names,
        norms=table("norms"),
        updates=updates,
        weights=table("weights"),
        groups=numpy.array([-1 if each is None or each.group is None else each.group for each in known], int),
        numels=numpy.array([each.numel if each else numpy.nan for each in known], float),
        global_norms=series("global_norm"),
        noise_scales=noise_scales,
        nonfinite={
            record.step: [(place.name, place.rank, place.micro_step) for place in record.nonfinite]
            for record in records
            if record.nonfinite and not record.loss_scale_overflow
        },
        overflows=int(series("loss_scale_overflow").sum()),
        discarded={record.step: record.global_norm for record in records if record.skipped},
        samples=[list(dict.fromkeys([*record.samples, *record.samples_by_loss])) for record in records],
        median_sample_norms=series("median_sample_norm"),
        median_sample_losses=series("median_sample_loss"),
        losses=series("loss"),
        rates=rates,
        limits=series("clipping"),
        seconds={phase: numpy.array([record.seconds.get(phase) for record in records], float) for phase in PHASES},
        memory=next((record.memory for record in reversed(records) if record.memory), {}),
        dtype=records[-1].dtype,
    )


def _in_the_models_order(names: list[str]) -> list[str]:
    """Older files have the optimizer's order. A module's parameters come together, and numbered modules by number."""
    seen: dict[tuple[int, str], int] = {}  # modules, by their parent and their own name

    def path(name: str) -> list[tuple[int, int, str]]:
        module, parts = -1, []
        for part in name.split("."):
            module = seen.setdefault((module, part), len(seen))
            parts.append((0, len(part), part) if part.isdigit() else (1, module, ""))
        return parts

    return sorted(names, key=path)
