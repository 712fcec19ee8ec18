"""The config's "deepspeed_ext" block."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from os import PathLike
from pathlib import PurePath
from typing import Any

from ..errors import ConfigError
from ..log import suggestion

BLOCK = "deepspeed_ext"


@dataclass(frozen=True)
class MonitorSettings:
    every: int = 1
    path: str | PathLike[str] | None = "grads.jsonl"
    select: Any = None
    samples: int = 0


@dataclass(frozen=True)
class Settings:
    sync: str | None = None
    kernels: str | None = None
    on_nonfinite: str = "skip"
    call_timeout: float | None = None
    monitor: MonitorSettings | None = None
    optimizer_layout: str | None = None


_CHOICES = {
    "sync": ("backward", "step"),
    "kernels": ("native", "torch"),
    "on_nonfinite": ("skip", "raise"),
    "optimizer_layout": ("flat", "whole"),
}
KEYS = [field.name for field in fields(Settings)]


def read_settings(config: Mapping[str, Any]) -> Settings:
    block = _known_keys(config.get(BLOCK), Settings, BLOCK)
    for key, choices in _CHOICES.items():
        if block.get(key) is None:
            block.pop(key, None)
        elif block[key] not in choices:
            raise _wrong(f"{BLOCK}.{key}", " or ".join(f'"{choice}"' for choice in choices), block[key])
    if block.get("call_timeout") is not None and not _is_positive(block["call_timeout"]):
        raise _wrong(f"{BLOCK}.call_timeout", "a positive number of seconds", block["call_timeout"])
    if block.get("monitor") is not None:
        block["monitor"] = _read_monitor(block["monitor"], f"{BLOCK}.monitor")
    return Settings(**block)


def _read_monitor(value: Any, name: str) -> MonitorSettings:
    block = _known_keys(value, MonitorSettings, name)
    every = block.get("every", 1)
    if not _is_positive(every) or every != int(every):
        raise _wrong(f"{name}.every", "a whole number of updates, at least 1", every)
    path = block.get("path")
    names_a_file = isinstance(path, str | PathLike) and PurePath(path).name not in ("", "..") and path != "auto"
    if path is not None and not names_a_file:
        raise _wrong(f"{name}.path", "a file's path, or null for no file", path)
    samples = 0 if block.get("samples") is None else block["samples"]
    if isinstance(samples, bool) or (samples != 0 and (not _is_positive(samples) or samples != int(samples))):
        raise _wrong(f"{name}.samples", "a whole number of samples to name in each record", samples)
    return MonitorSettings(**{**block, "every": int(every), "samples": int(samples)})


def _known_keys(block: Any, kind: type, name: str) -> dict[str, Any]:
    if block is None:
        return {}
    keys = [field.name for field in fields(kind)]
    if not isinstance(block, Mapping):
        raise _wrong(name, f"an object with keys from {', '.join(keys)}", block)
    for key in block:
        if key not in keys:
            raise ConfigError(
                f'Unknown config key "{name}.{key}".{suggestion(str(key), keys, most=1)} Known keys: {", ".join(keys)}.'
            )
    return dict(block)


def _is_positive(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < math.inf


def _wrong(key: str, expected: str, value: Any) -> ConfigError:
    return ConfigError(f'Config key "{key}" must be {expected}, not {value!r}.')
