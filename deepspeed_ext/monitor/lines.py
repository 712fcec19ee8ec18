"""Reads one line of a monitor file, and checks every field."""

import json
import math
import sys
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy
from numpy.typing import NDArray

from .records import VERSION

_DETAILS = "max_abs mean zero_fraction nonfinite_count grad_to_weight update_to_weight layer_noise_scale".split()
_LARGEST_COUNT = 10**12

Place = tuple[str, int, int]  # name, rank and micro-step


class DamagedLine(Exception):
    """Says what is wrong with it."""


class OtherVersion(DamagedLine):
    """A record, but of a format that this release does not know."""


class Sample(NamedTuple):
    rank: int
    micro_step: int
    row: int
    norm: float | None  # None if it was not measured
    loss: float | None = None
    document: int | None = None
    tokens: tuple[int, ...] = ()
    worst: int | None = None  # the place among `tokens` of the one with the largest loss
    labelled: int = 1  # the tokens that `loss` is the mean of


@dataclass
class Line:
    """Missing and non-finite figures are NaN."""

    step: int
    run: str | None  # the first release wrote none, and no `start` or `every`
    start: int
    every: int
    names: list[str]
    norms: NDArray[numpy.float64]
    global_norm: float
    noise_scale: float
    nonfinite: list[Place]
    is_overflow: bool
    is_discarded: bool
    samples: list[Sample]  # by norm and then by loss, each once
    median_sample_norm: float
    median_sample_loss: float
    loss: float
    rates: list[float]
    dtype: str  # the coarsest among the weights and their reduction


def parse_line(data: bytes) -> Line:
    record = _load(data)
    if (version := _count(record, "version")) != VERSION:
        raise OtherVersion(f"version {version}")
    step, norms, run = _count(record, "step"), record.get("norm"), record.get("run")
    if not isinstance(norms, dict):
        raise DamagedLine('"norm" is not an object')
    if not isinstance(run, str | None):
        raise DamagedLine('"run" is not text')
    if not isinstance(rates := record.get("lr", []), list):
        raise DamagedLine('"lr" is not a list')
    if not isinstance(dtype := record.get("dtype", ""), str):
        raise DamagedLine('"dtype" is not text')
    for key in _DETAILS:
        table = record.get(key, {})
        if not isinstance(table, dict) or not set(map(type, table.values())) <= {float, int, type(None)}:
            raise DamagedLine(f'"{key}" is not an object of numbers')
    return Line(
        step=step,
        run=run,
        start=_count(record, "start", default=step),
        every=_count(record, "every", default=_LARGEST_COUNT),
        names=list(norms),
        norms=_norms(list(norms.values())),
        global_norm=_figure(record.get("global_norm"), '"global_norm"'),
        noise_scale=_figure(record.get("noise_scale"), '"noise_scale"'),
        nonfinite=_places(record.get("nonfinite") or []),
        is_overflow=_flag(record, "loss_scale_overflow"),
        is_discarded=_flag(record, "skipped"),
        samples=list(dict.fromkeys([*_samples(record, "samples"), *_samples(record, "samples_by_loss")])),
        median_sample_norm=_figure(record.get("median_sample_norm"), '"median_sample_norm"'),
        median_sample_loss=_signed(record.get("median_sample_loss"), '"median_sample_loss"'),
        loss=_signed(record.get("loss"), '"loss"'),
        rates=[_signed(rate, "a rate") for rate in rates],
        dtype=dtype,
    )


def _load(data: bytes) -> dict[str, Any]:
    try:
        record = json.loads(data)
    except RecursionError:
        raise DamagedLine("it is nested too deeply") from None
    except ValueError:
        raise DamagedLine("it is not JSON") from None
    if not isinstance(record, dict):
        raise DamagedLine("it is not an object")
    return record


def _count(record: dict[str, Any], key: str, default: int | None = None) -> int:
    value: Any = record.get(key, default)
    if type(value) not in (int, float) or not 0 <= value <= _LARGEST_COUNT or value != int(value):
        raise DamagedLine(f'"{key}" is not a count' if key in record else f'it has no "{key}"')
    return int(value)


def _flag(record: dict[str, Any], key: str) -> bool:
    if not isinstance(value := record.get(key, False), bool):
        raise DamagedLine(f'"{key}" is not true or false')
    return value


def _figure(value: Any, what: str) -> float:
    if value is None:
        return math.nan
    if type(value) not in (int, float) or value < 0:
        raise DamagedLine(f"{what} is {value!r:.30}, not a number from 0 up")
    return float(value) if value <= sys.float_info.max else math.nan


def _signed(value: Any, what: str) -> float:
    return -_figure(-value, what) if type(value) in (int, float) and value < 0 else _figure(value, what)


def _norms(values: list[Any]) -> NDArray[numpy.float64]:
    if set(map(type, values)) <= {float, int}:  # most lines, and far quicker
        norms = numpy.array(values)
        if norms.dtype == float and ((norms >= 0) & (norms < math.inf)).all():
            return norms
    return numpy.array([_figure(value, "a norm") for value in values], float)


def _samples(record: dict[str, Any], key: str) -> list[Sample]:
    if not isinstance(entries := record.get(key) or [], list) or not all(isinstance(each, dict) for each in entries):
        raise DamagedLine(f'"{key}" is not a list of samples')
    return list(map(_sample, entries))


def _sample(entry: dict[str, Any]) -> Sample:
    tokens = entry.get("tokens", [])
    if not isinstance(tokens, list) or not all(type(each) is int and 0 <= each < 2**31 for each in tokens):
        raise DamagedLine("a sample's tokens are not a list of ids")
    document, worst = (_count(entry, key) if key in entry else None for key in ("document", "worst"))
    if worst is not None and worst >= len(tokens):
        raise DamagedLine("a sample's worst token is not among its tokens")
    norm = _figure(entry["norm"], "a sample's norm") if "norm" in entry else None
    loss = _signed(entry["loss"], "a sample's loss") if "loss" in entry else None
    return Sample(
        _count(entry, "rank"),
        _count(entry, "micro_step"),
        _count(entry, "row"),
        norm,
        loss,
        document,
        tuple(tokens),
        worst,
        _count(entry, "labelled", default=1),
    )


def _places(records: Any) -> list[Place]:
    if not isinstance(records, list) or not all(
        isinstance(r, dict) and isinstance(r.get("name"), str) for r in records
    ):
        raise DamagedLine('"nonfinite" is not a list of places')
    return [(record["name"], _count(record, "rank"), _count(record, "micro_step")) for record in records]
