"""The config's "deepspeed_ext" block. A field's description completes the message "... must be"."""

from collections.abc import Mapping
from os import PathLike
from pathlib import PurePath
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    StrictBool,
    StrictFloat,
    StrictInt,
    ValidationError,
)

from ..errors import ConfigError
from ..log import suggestion
from .orders import Orders

BLOCK = "deepspeed_ext"


def _names_a_file(path: str | PathLike[str]) -> str | PathLike[str]:
    if PurePath(path).name in ("", "..") or path == "auto":
        raise ValueError(path)
    return path


Integer = Annotated[StrictInt, BeforeValidator(lambda n: int(n) if isinstance(n, float) and n.is_integer() else n)]
Count = Annotated[Integer, Field(ge=0)]
File = Annotated[Annotated[str, Field(strict=True)] | PathLike, AfterValidator(_names_a_file)]


class MonitorSettings(BaseModel, frozen=True, extra="forbid", arbitrary_types_allowed=True):
    every: Integer = Field(default=1, ge=1, description="a whole number of updates, at least 1")
    path: File | None = Field(default="grads.jsonl", description="a file's path, or null for no file")
    select: Any = None
    samples: Count = Field(default=0, description="a whole number of samples to name in each record")
    sample_tokens: Count = Field(default=0, description="a whole number of token ids to keep of each sample")


class Settings(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    sync: Literal["backward", "step"] | None = Field(default=None, description='"backward" or "step"')
    kernels: Literal["native", "torch"] | None = Field(default=None, description='"native" or "torch"')
    on_nonfinite: Literal["skip", "raise"] = Field(default="skip", description='"skip" or "raise"')
    call_timeout: StrictFloat | None = Field(default=None, gt=0, description="a positive number of seconds")
    gather_on_use: StrictBool = Field(default=True, description="true or false")
    monitor: MonitorSettings | None = None
    optimizer_layout: Literal["flat", "whole"] | None = Field(default=None, description='"flat" or "whole"')


def read_settings(config: Mapping[str, Any]) -> Settings:
    """Validate our block of `config`, and name its first wrong key in a `ConfigError`."""
    block, orders = {} if config.get(BLOCK) is None else config[BLOCK], Orders.given()
    try:
        return Settings.model_validate(orders.applied_to(block) if orders else block)
    except ValidationError as error:
        problem = error.errors()[0]
    is_in_monitor = problem["loc"][:1] == ("monitor",)
    fields = (MonitorSettings if is_in_monitor else Settings).model_fields
    path = [BLOCK, *map(str, problem["loc"][: 1 + is_in_monitor])]
    name, key, known = ".".join(path), path[-1], ", ".join(fields)
    if problem["type"] in ("extra_forbidden", "invalid_key"):
        raise ConfigError(f'Unknown config key "{name}".{suggestion(key, fields, most=1)} Known keys: {known}.')
    expected = fields[key].description if key in fields else f"an object with keys from {known}"
    raise ConfigError(f'Config key "{name}" must be {expected}, not {problem["input"]!r}.')
