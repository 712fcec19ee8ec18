"""What `deepspeed-ext run` tells the engines in the processes that it starts."""

import base64
import copy
import json
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

# DeepSpeed's launcher passes variables that begin like this on to other nodes, through a shell.
VARIABLE = "PYTHON_DEEPSPEED_EXT_RUN"


class Orders(NamedTuple):
    overrides: dict[str, Any]  # by dotted key, within our block
    step_hooks: list[str]
    folder: str  # where their modules may lie
    receipt: str  # a file that an engine makes

    @classmethod
    def given(cls) -> "Orders | None":
        return cls(*json.loads(base64.b32decode(text))) if (text := os.environ.get(VARIABLE)) else None

    def encoded(self) -> str:
        data = json.dumps(self).encode()
        return base64.b32encode(data + b" " * (-len(data) % 5)).decode()  # with no "=", which some launchers split at

    def applied_to(self, block: Any) -> Any:
        if not self.overrides or not isinstance(block, Mapping):
            return block
        result = dict(block)
        for key, value in self.overrides.items():
            *path, last = key.split(".")
            inner = result
            for name in path:
                inner[name] = inner = copy.copy(inner[name]) if isinstance(inner.get(name), dict) else {}
            inner[last] = value
        return result
