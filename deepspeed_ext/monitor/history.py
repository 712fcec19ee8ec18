"""Reads a monitor file back into arrays."""

import json
import os
from dataclasses import dataclass
from typing import Any

import numpy
from numpy.typing import NDArray

from ..errors import ArgumentError
from .records import FIRST_DETAIL, VERSION

_DETAILS = f', "{FIRST_DETAIL}": {{'.encode()
_LINES_TO_TELL = 20  # a file with no record among its first lines is not ours


@dataclass
class History:
    """Missing and non-finite figures are NaN."""

    steps: NDArray[numpy.int64]
    names: list[str]
    norms: NDArray[numpy.float64]  # a row per step, a column per name
    global_norms: NDArray[numpy.float64]
    noise_scales: NDArray[numpy.float64]
    nonfinite: dict[int, list[dict[str, Any]]]  # by step, leaving out routine overflows of the loss scale
    overflows: int
    unreadable_lines: int


def read_history(path: str | os.PathLike[str]) -> History:
    records: list[dict[str, Any]] = []
    columns: dict[str, int] = {}
    last_names: list[str] = []
    places = numpy.zeros(0, int)
    unreadable = 0
    try:
        with open(path, "rb", buffering=1 << 20) as file:
            for line in file:
                if (record := _parse(line, path)) is None:
                    unreadable += bool(line.strip())
                    if unreadable == _LINES_TO_TELL and not records:
                        break
                    continue
                if (names := list(record["norm"])) != last_names:
                    last_names, places = names, numpy.array([columns.setdefault(n, len(columns)) for n in names], int)
                record["norm"] = (places, record.pop("values"))
                while records and records[-1]["step"] >= record["step"]:  # a run resumed from an earlier checkpoint
                    records.pop()
                records.append(record)
    except OSError as error:
        raise ArgumentError(f"Cannot read {path}: {error.strerror}.") from error
    if not records:
        found = "none of its lines is a record with a version, a step and norms" if unreadable else "it is empty"
        raise ArgumentError(f"{path} holds no records of the deepspeed_ext monitor: {found}.")

    norms = numpy.full((len(records), len(columns)), numpy.nan)
    for row, record in zip(norms, records, strict=True):
        places, values = record["norm"]
        row[places] = values
    is_overflow = [bool(record.get("loss_scale_overflow")) for record in records]
    return History(
        steps=numpy.array([record["step"] for record in records]),
        names=list(columns),
        norms=norms,
        global_norms=numpy.array([record.get("global_norm") for record in records], float),
        noise_scales=numpy.array([record.get("noise_scale") for record in records], float),
        nonfinite={
            record["step"]: record["nonfinite"]
            for record, overflow in zip(records, is_overflow, strict=True)
            if record.get("nonfinite") and not overflow
        },
        overflows=sum(is_overflow),
        unreadable_lines=unreadable,
    )


def _parse(line: bytes, path: object) -> dict[str, Any] | None:
    end = line.find(_DETAILS)
    can_skip_details = end >= 0 and line.endswith((b"}}\n", b"}}\r\n")) and line.find(b'"norm": {', 0, end) >= 0
    try:
        record = json.loads(line[:end] + b"}" if can_skip_details else line)
        version, step, norms = record["version"], record["step"], record["norm"]
        if version == VERSION:
            record["values"] = numpy.array(list(norms.values()), float)
    except (ValueError, KeyError, TypeError, AttributeError):
        return None
    if version != VERSION:
        raise ArgumentError(f"{path} has records of version {version!r}, and this release reads version {VERSION}.")
    return dict(record) if isinstance(step, int) else None
