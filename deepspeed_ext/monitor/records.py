"""One record, and its line in the file. docs/monitor.md describes the format."""

import functools
import json
import math
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pydantic

from ..log import printable

VERSION = 1
TAG_PREFIX = "grads/"
PHASES = ("forward", "backward", "update", "other")
PLACES, MEMORY_KINDS = ("device", "host"), ("weights", "gradients", "optimizer", "buffers", "activations", "peak")
_NUMBERS = pydantic.TypeAdapter(list[float])  # NaN and Inf become null
_LONGEST_TAG = 200  # bytes, so that it fits into a file's name


@dataclass
class Record:
    step: int
    overall: dict[str, Any]
    tables: dict[str, tuple[tuple[str, ...], list[float]]]  # field: its names, and a value for each

    def line(self) -> str:
        overall = {key: _figure(value) for key, value in self.overall.items()}
        head = json.dumps({"version": VERSION, "step": self.step, **overall}, allow_nan=False)
        return head[:-1] + "".join(f', "{field}": {_object(*table)}' for field, table in self.tables.items()) + "}\n"

    def figures(self, norms_only: bool = False) -> dict[str, float]:
        """The finite numbers, under the tags that dashboards get."""
        return {TAG_PREFIX + tag: value for tag, value in self._tagged(norms_only) if math.isfinite(value)}

    def _tagged(self, norms_only: bool) -> Iterator[tuple[str, float]]:
        yield from ((key, self.overall[key]) for key in ("global_norm", "noise_scale"))
        for field, (names, values) in self.tables.items():
            if field == "norm" or not norms_only:
                yield from ((f"{field}/{tag}", value) for tag, value in zip(_tags(names), values, strict=True))


def _object(names: tuple[str, ...], values: list[float]) -> str:
    """pydantic writes numbers five times as fast as `json`, but only `json` can escape every name."""
    return _template(names) % tuple(_NUMBERS.dump_json(values).decode()[1:-1].split(",")[: len(names)])


@functools.lru_cache(maxsize=32)
def _template(names: tuple[str, ...]) -> str:
    return "{" + ", ".join(json.dumps(name).replace("%", "%%") + ": %s" for name in names) + "}"


@functools.lru_cache(maxsize=32)
def _tags(names: tuple[str, ...]) -> list[str]:
    """DeepSpeed's CSV monitor names a file after each tag. A name that would get none to itself gets a checksum."""
    files = [name.replace("/", "_").replace(" ", "_") for name in names]
    uses = Counter(files)
    tags = []
    for name, file in zip(names, files, strict=True):
        text = printable(name).encode()[-_LONGEST_TAG:].decode(errors="ignore")
        is_fit = text == name and (uses[file] == 1 or file == name)
        tags.append(name if is_fit else f"{text}~{zlib.crc32(ascii(name).encode()):08x}")
    return tags


def _figure(value: Any) -> Any:
    """JSON has no NaN."""
    return None if isinstance(value, float) and not math.isfinite(value) else value
