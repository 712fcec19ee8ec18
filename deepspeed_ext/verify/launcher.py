"""Starts ranks on this machine. Unlike DeepSpeed's launcher, it does not import torch twice to do so."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

TIMED_OUT = 124
_GRACE_SECONDS = 10  # for the others to report the failure of one rank


def run_ranks(
    arguments: Sequence[str], environments: Sequence[Mapping[str, str]], time_limit: float = float("inf")
) -> int:
    """Run Python with `arguments` once for each of `environments`, and return the first status that is not 0."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    size = str(len(environments))
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": size, "LOCAL_SIZE": size}
    threads = max((os.cpu_count() or 1) // len(environments), 1)
    defaults = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": str(min(threads, 8))}
    wholes = [
        {**defaults, **os.environ, **shared, "RANK": str(rank), "LOCAL_RANK": str(rank), **own}
        for rank, own in enumerate(environments)
    ]
    try:
        return _run(arguments, wholes, time_limit)
    finally:
        remove_allreduce_buffers(port)


def remove_allreduce_buffers(port: int) -> None:
    """On CPU ranks DeepSpeed leaves 66 MB a rank in shared memory, under the address of their rendezvous."""
    for buffer in Path("/dev/shm").glob(f"deepspeed_allreduce_buffer_{os.getuid()}_127.0.0.1_{port}_*"):
        buffer.unlink(missing_ok=True)


def run_program(arguments: Sequence[str], time_limit: float = float("inf")) -> int:
    """The same for one process that is no rank."""
    return _run(arguments, [os.environ], time_limit)


def _run(arguments: Sequence[str], environments: Sequence[Mapping[str, str]], time_limit: float) -> int:
    ranks: list[subprocess.Popen[bytes]] = []
    on_termination = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        for environment in environments:
            ranks.append(subprocess.Popen([sys.executable, "-u", *arguments], env=environment))
        return _wait(ranks, time.monotonic() + time_limit)
    finally:
        for process in ranks:
            process.terminate()  # first, so that one that has started ranks itself can end them
        for process in ranks:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE_SECONDS)
            process.kill()
            process.wait()
        signal.signal(signal.SIGTERM, on_termination)


def _wait(ranks: list["subprocess.Popen[bytes]"], deadline: float) -> int:
    failure = 0
    while time.monotonic() < deadline:
        statuses = [process.poll() for process in ranks]
        if not failure and (failure := next(filter(None, statuses), 0)):
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        if None not in statuses:
            break
        time.sleep(0.05)
    else:
        failure = failure or TIMED_OUT
    return failure if failure >= 0 else 128 - failure
