"""Reads one line of a monitor file, and checks every field. Missing and non-finite figures become NaN."""

import json
import math
from dataclasses import dataclass
from typing import Annotated, Any

import numpy
from numpy.typing import NDArray
from pydantic import AfterValidator, BaseModel, Field, StrictBool, StrictFloat, ValidationError, model_validator

from ..config.settings import Integer
from ..log import escaped
from .records import VERSION

_LARGEST_COUNT = 10**12
_SPARSE = 0.5  # of a gradient's elements are zero

_finite = AfterValidator(lambda value: value if value is not None and math.isfinite(value) else math.nan)
Count = Annotated[Integer, Field(ge=0, le=_LARGEST_COUNT)]
Size = Annotated[StrictFloat, Field(ge=0)] | None
Figure = Annotated[Size, _finite]  # never None
Signed = Annotated[StrictFloat | None, _finite]
Tokens = tuple[Annotated[int, Field(strict=True, ge=0, lt=2**31)], ...]


class DamagedLine(Exception):
    """Says what is wrong with it."""


class OtherVersion(DamagedLine):
    """A record, but of a format that this release does not know."""


class Sample(BaseModel, frozen=True):
    rank: Count
    micro_step: Count
    row: Count
    document: Count | None = None
    norm: Figure = None  # None if it was not measured
    loss: Signed = None
    labelled: Count = 1  # the tokens that `loss` is the mean of
    tokens: Tokens = ()
    worst: Count | None = None  # the place among `tokens` of the one with the largest loss
    input_tokens: Tokens = ()  # an encoder's

    @model_validator(mode="after")
    def _has_its_worst(self) -> "Sample":
        if self.worst is not None and self.worst >= len(self.tokens):
            raise ValueError("its worst token is not among its tokens")
        return self


class Place(BaseModel):
    name: str
    rank: Count
    micro_step: Count


class Parameter(BaseModel):
    numel: Count
    group: Count | None = None


class _Versioned(BaseModel):
    version: Count


class Overall(BaseModel):
    step: Count
    run: str | None = None  # the first release wrote none, and no `start` or `every`
    start: Count = 0
    every: Count = _LARGEST_COUNT
    dtype: str = ""
    loss: Signed = math.nan
    lr: list[Signed] = []
    clipping: Figure = math.nan
    global_norm: Figure = math.nan
    noise_scale: Figure = math.nan
    nonfinite: list[Place] = []
    loss_scale_overflow: StrictBool = False
    skipped: StrictBool = False
    samples: list[Sample] = []
    samples_by_loss: list[Sample] = []
    median_sample_norm: Figure = math.nan
    median_sample_loss: Signed = math.nan
    seconds: dict[str, Figure] = {}
    memory: dict[str, dict[str, Figure]] = {}
    parameters: dict[Any, Parameter] = {}


class _Tables(BaseModel):
    norm: dict[Any, Size]
    max_abs: dict[Any, Size] = {}
    mean: dict[Any, StrictFloat | None] = {}
    zero_fraction: dict[Any, StrictFloat | None] = {}
    nonfinite_count: dict[Any, Size] = {}
    grad_to_weight: dict[Any, Size] = {}
    update_to_weight: dict[Any, Size] = {}
    layer_noise_scale: dict[Any, Size] = {}


@dataclass
class Line:
    overall: Overall
    names: list[str]
    norms: NDArray[numpy.float64]
    updates: NDArray[numpy.float32]  # over the weight's norm
    weights: NDArray[numpy.float32]  # their norms


def parse_line(data: bytes) -> Line:
    record = _load(data)
    try:
        if (version := _Versioned.model_validate(record).version) != VERSION:
            raise OtherVersion(f"version {version}")
        overall = Overall.model_validate({"start": record.get("step"), **record})
        tables = _Tables.model_validate(record)
    except ValidationError as error:
        problem = error.errors()[0]
        key = f'"{".".join(map(str, problem["loc"])):.60}"'
        cause = f"it has no {key}" if problem["type"] == "missing" else f"{key} is {problem['input']!r:.30}"
        raise DamagedLine(escaped(cause)) from None
    names = list(tables.norm)
    norms, ratios, updates, zeros = (
        _column(table, names)
        for table in (tables.norm, tables.grad_to_weight, tables.update_to_weight, tables.zero_fraction)
    )
    updates[(updates == 0) & (zeros > _SPARSE) & (norms > 0)] = math.nan  # the sampled elements may have missed it
    with numpy.errstate(all="ignore"):
        return Line(overall, names, norms, updates.astype("float32"), (norms / ratios).astype("float32"))


def _load(data: bytes) -> dict[str, Any]:
    """Not with pydantic's parser, which refuses names that are not valid Unicode."""
    try:
        record = json.loads(data, parse_constant=lambda _: None)
    except RecursionError:
        raise DamagedLine("it is nested too deeply") from None
    except ValueError:
        raise DamagedLine("it is not JSON") from None
    if not isinstance(record, dict):
        raise DamagedLine("it is not an object")
    return {key: value for key, value in record.items() if value is not None}


def _column(table: dict[str, float | None], names: list[str]) -> NDArray[numpy.float64]:
    column = numpy.array(list(map(table.get, names)), float)
    return numpy.where(numpy.isfinite(column), column, math.nan)
