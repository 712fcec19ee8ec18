"""Runs the check in this process if a launcher made it a rank, and otherwise starts the ranks."""

import os

from .. import DeepSpeedExtError
from .config import Machine, adapt, read
from .placement import device_count, place

_SET_BY_LAUNCHERS = ("LOCAL_RANK", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE")


def verify(path: str | None, ranks: int | None) -> int:
    config = None if path is None else read(path)
    if any(name in os.environ for name in _SET_BY_LAUNCHERS):
        if ranks is not None:
            raise DeepSpeedExtError("--ranks starts ranks, but a launcher has done so already. Leave it out.")
        from .rank import run

        return run(config)
    if ranks is not None and ranks < 1:
        raise DeepSpeedExtError(f"--ranks must be at least 1, not {ranks}.")
    if config is not None:
        adapt(config, Machine(ranks=1, rows=1, width=1, has_bf16=True, has_fp16=True))  # one message, not one a rank
    placement = place(ranks or device_count() or 2, share=True)
    print(f"Starting {placement}.", flush=True)
    return placement.run(["-m", "deepspeed_ext.verify", *([] if path is None else [f"--config={path}"])])
