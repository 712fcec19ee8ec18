"""Reads a monitor file back into arrays, run by run."""

import functools
import os
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy
from numpy.typing import NDArray

from ..errors import ArgumentError
from .lines import DamagedLine, Line, OtherVersion, Place, Sample, parse_line
from .records import VERSION

LONGEST_LINE = 1 << 27  # bytes; a record of 100,000 parameters takes about half
MOST_CELLS = 500_000_000  # records times parameters, in one run
MOST_RUNS = 1000
_LINES_TO_TELL = 20  # a file with no record among its first lines is not ours


@dataclass
class Run:
    """One engine's training, with its resumptions. Missing and non-finite figures are NaN."""

    first_line: int
    last_line: int
    steps: NDArray[numpy.int64]
    names: list[str]
    norms: NDArray[numpy.float64]  # a row per step, a column per name
    global_norms: NDArray[numpy.float64]
    noise_scales: NDArray[numpy.float64]
    nonfinite: dict[int, list[Place]]  # by step, leaving out routine overflows of the loss scale
    overflows: int
    discarded: dict[int, float]  # the global norm by step
    samples: list[list[Sample]]  # for each step
    median_sample_norms: NDArray[numpy.float64]
    median_sample_losses: NDArray[numpy.float64]
    losses: NDArray[numpy.float64]
    rates: list[list[float]]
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
        self.start = line.start if line.run is not None else 0
        self.lines: list[Line] = []
        self.names: dict[str, None] = {}

    def add(self, number: int, line: Line) -> None:
        if self.lines and line.names == self.lines[-1].names:
            line.names = self.lines[-1].names  # one list for all
        else:
            self.names.update(dict.fromkeys(line.names))
        has_loaded = bool(self.lines) and line.start != self.lines[-1].start
        self._rewind(min(line.start, line.step - 1) if has_loaded else line.step - 1)
        self.lines.append(line)
        self.last_line = number
        self._check_size()

    def resume_with(self, later: "_Stretch") -> None:
        self._rewind(min(later.start, later.lines[0].step - 1))
        self.lines += later.lines
        self.names |= later.names
        self.last_line = later.last_line
        self._check_size()

    def has_trained(self, step: int) -> bool:
        return self.start < step < self.lines[-1].step + self.lines[-1].every

    def _rewind(self, step: int) -> None:
        while self.lines and self.lines[-1].step > step:
            self.lines.pop()

    def _check_size(self) -> None:
        if len(self.lines) * len(self.names) > MOST_CELLS:
            raise _over_limit(self.last_line, f"a run has more than {MOST_CELLS:,} norms")


def read_history(path: str | os.PathLike[str]) -> History:
    history = History()
    stretches: dict[str | None, _Stretch] = {}
    try:
        for number, line in _lines(path, history):
            if line.run not in stretches:
                if len(stretches) == MOST_RUNS:
                    raise _over_limit(number, f"there are more than {MOST_RUNS:,} runs")
                stretches[line.run] = _Stretch(number, line)
            stretches[line.run].add(number, line)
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
    lines = stretch.lines
    columns: dict[str, int] = {}
    places = {
        key: numpy.array([columns.setdefault(name, len(columns)) for name in names], int)
        for key, names in {id(line.names): line.names for line in lines}.items()
    }
    norms = numpy.full((len(lines), len(columns)), numpy.nan)
    for row, line in zip(norms, lines, strict=True):
        row[places[id(line.names)]] = line.norms
    return Run(
        first_line=stretch.first_line,
        last_line=stretch.last_line,
        steps=numpy.array([line.step for line in lines]),
        names=list(columns),
        norms=norms,
        global_norms=numpy.array([line.global_norm for line in lines]),
        noise_scales=numpy.array([line.noise_scale for line in lines]),
        nonfinite={line.step: line.nonfinite for line in lines if line.nonfinite and not line.is_overflow},
        overflows=sum(line.is_overflow for line in lines),
        discarded={line.step: line.global_norm for line in lines if line.is_discarded},
        samples=[line.samples for line in lines],
        median_sample_norms=numpy.array([line.median_sample_norm for line in lines]),
        median_sample_losses=numpy.array([line.median_sample_loss for line in lines]),
        losses=numpy.array([line.loss for line in lines]),
        rates=[line.rates for line in lines],
        dtype=lines[-1].dtype,
    )
