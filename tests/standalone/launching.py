"""Starts programs the way users do, on the CPU and this machine's loopback address."""

import atexit
import contextlib
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

from deepspeed_ext.verify.launcher import remove_allreduce_buffers

ROOT = Path(__file__).parents[2]
PROGRAMS = Path(sys.executable).parent
ON_CPU = {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    atexit.register(remove_allreduce_buffers, port)
    return str(port)


def deepspeed_launcher(ranks=2):
    return ["deepspeed", f"--num_gpus={ranks}", "--master_addr=127.0.0.1", f"--master_port={free_port()}"]


@contextlib.contextmanager
def started(command, cwd=ROOT, **environment):
    defaults = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "PATH": f"{PROGRAMS}:{os.environ['PATH']}"}
    process = subprocess.Popen(
        list(map(str, command)),
        cwd=cwd,
        env=os.environ | ON_CPU | defaults | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def output_of(process, succeeds=True):
    output = process.communicate()[0]
    assert (process.returncode == 0) == succeeds, output[-5000:]
    return output


def run(command, succeeds=True, **options):
    with started(command, **options) as process:
        return output_of(process, succeeds)
