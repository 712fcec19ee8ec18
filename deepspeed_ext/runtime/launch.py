"""Starts that `deepspeed.initialize` does not handle by itself, and a clean exit."""

import atexit
import functools
import os
import socket
import time

import torch.distributed
from deepspeed import comm

_RENDEZVOUS = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT")
_UNDER_MPI = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "PMIX_RANK", "MV2_COMM_WORLD_SIZE")


@functools.cache
def linger_at_exit() -> None:
    """gloo's threads need the GIL to drop a finished collective, and abort the process if Python is shutting down."""
    atexit.register(time.sleep, 0.1)


def prepare_environment(port: int) -> None:
    environment = os.environ
    if torch.distributed.is_initialized() or all(name in environment for name in _RENDEZVOUS):
        return
    if any(name in environment for name in _UNDER_MPI):
        if "MASTER_ADDR" in environment:  # the discovery would replace it with the host's first address
            address = environment["MASTER_ADDR"]
            comm.mpi_discovery(int(environment.get("MASTER_PORT", port)), verbose=False)
            environment["MASTER_ADDR"] = address
    elif all(environment.get(name, "1") == "1" for name in ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS")):
        # A single process, for which DeepSpeed would look for MPI.
        environment.update(RANK="0", WORLD_SIZE="1")
        environment.setdefault("LOCAL_RANK", "0")
        environment.setdefault("MASTER_ADDR", "127.0.0.1")
        environment.setdefault("MASTER_PORT", str(_free_port()))


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
