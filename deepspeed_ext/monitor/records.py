"""One record, and its line in the file. docs/monitor.md describes the format."""

import functools
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

VERSION = 1
# The report needs nothing from here on, and the line's bulk is here.
FIRST_DETAIL = "max_abs"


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
        return {f"grads/{tag}": value for tag, value in self._tagged(norms_only) if math.isfinite(value)}

    def _tagged(self, norms_only: bool) -> Iterator[tuple[str, float]]:
        yield from ((key, self.overall[key]) for key in ("global_norm", "noise_scale"))
        for field, (names, values) in self.tables.items():
            if field == "norm" or not norms_only:
                yield from ((f"{field}/{name}", value) for name, value in zip(names, values, strict=True))


@functools.lru_cache(maxsize=32)
def _template(names: tuple[str, ...], placeholder: str) -> str:
    """Several times as fast as `json.dumps`, which matters with a record at every step."""
    return "{" + ", ".join(f"{json.dumps(name).replace('%', '%%')}: {placeholder}" for name in names) + "}"


def _is_nonfinite(value: Any) -> bool:
    return isinstance(value, float) and not math.isfinite(value)
