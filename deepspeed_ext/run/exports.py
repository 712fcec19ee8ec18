"""Keeps `.deepspeed_env` from changing what `run` has set.

DeepSpeed's launcher lets that file override the variables that it passes to other nodes, and accelerate appends its
whole environment to it at each launch.
"""

import contextlib
import os
from pathlib import Path
from typing import Any

from ..config.orders import VARIABLE
from ..patching import Patches

_SITE = str(Path(__file__).with_name("site"))


def with_our_site(python_path: str) -> str:
    return os.pathsep.join([_SITE, *(entry for entry in python_path.split(os.pathsep) if entry not in ("", _SITE))])


def keep_our_exports() -> None:
    from deepspeed.launcher.multinode_runner import MultiNodeRunner

    add_export, orders = MultiNodeRunner.add_export, os.environ[VARIABLE]

    def add_ours(runner: Any, key: str, value: str) -> None:
        ours = {VARIABLE: orders, "PYTHONPATH": with_our_site(value.strip())}
        add_export(runner, key, ours.get(key.strip(), value))

    Patches().set(MultiNodeRunner, "add_export", add_ours)


def forget_orders() -> None:
    """Removes our variable from the file, or it would turn the engine on in a later launch without `run`."""
    file = Path(os.environ.get("DS_ENV_FILE", ".deepspeed_env"))
    with contextlib.suppress(OSError):
        lines = file.read_bytes().splitlines(keepends=True)
        if (others := [line for line in lines if not line.startswith(f"{VARIABLE}=".encode())]) != lines:
            file.write_bytes(b"".join(others))
