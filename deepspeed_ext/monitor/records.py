"""One record, and its line in the file. docs/monitor.md describes the format."""

import functools
import json
import math
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..log import printable

VERSION = 1
# The report needs nothing from here on, and the line's bulk is here.
FIRST_DETAIL = "max_abs"
TAG_PREFIX = "grads/"
_LONGEST_TAG = 200  # bytes, so that it fits into a file's name


@dataclass
class Record:
    step: int
    overall: dict[str, Any]
    tables: dict[str, tuple[tuple[str, ...], list[float]]]  # field: its names, and a value for each

    def line(self) -> str:
        overall = {key: None if _is_nonfinite(value) else value for key, value in self.overall.items()}
        parts = [json.dumps({"version": VERSION, "step": self.step, **overall}, allow_nan=False)[:-1]]
        for field, (names, values) in self.tables.items():
            if math.isfinite(sum(values)):
                table = _template(names, "%.8g") % tuple(values)
            else:
                table = _template(names, "%s") % tuple(f"{x:.8g}" if math.isfinite(x) else "null" for x in values)
            parts.append(f'"{field}": {table}')
        return ", ".join(parts) + "}\n"

    def figures(self, norms_only: bool = False) -> dict[str, float]:
        """The finite numbers, under the tags that dashboards get."""
        return {TAG_PREFIX + tag: value for tag, value in self._tagged(norms_only) if math.isfinite(value)}

    def _tagged(self, norms_only: bool) -> Iterator[tuple[str, float]]:
        yield from ((key, self.overall[key]) for key in ("global_norm", "noise_scale"))
        for field, (names, values) in self.tables.items():
            if field == "norm" or not norms_only:
                yield from ((f"{field}/{tag}", value) for tag, value in zip(_tags(names), values, strict=True))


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


@functools.lru_cache(maxsize=32)
def _template(names: tuple[str, ...], placeholder: str) -> str:
    """Several times as fast as `json.dumps`, which matters with a record at every step."""
    return "{" + ", ".join(f"{json.dumps(name).replace('%', '%%')}: {placeholder}" for name in names) + "}"


def _is_nonfinite(value: Any) -> bool:
    return isinstance(value, float) and not math.isfinite(value)
