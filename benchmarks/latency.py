"""The training step on two CPU ranks whose link delays each packet by 1 ms, beside stock DeepSpeed and FSDP2.

It makes two network namespaces, so it needs root, and Debian's iproute2, vde-switch and vde-wirefilter. The delay is
added in user space, which takes CPU time and limits the bandwidth, so the model is narrow.
"""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

DELAY_MS = 1  # each way
ADDRESSES = ("192.0.2.1", "192.0.2.2")  # they exist only inside the namespaces
TAP = "delayed"
ENGINES = ["FSDP2", *(f"{who} {stage}" for stage in (2, 3) for who in ("stock", "ours"))]
NARROW = {"hidden_size": 64, "intermediate_size": 172, "num_hidden_layers": 16, "vocab_size": 512}


@contextlib.contextmanager
def running(host: str, *command: object, **options: Any) -> Iterator[subprocess.Popen]:
    # The link's programs end when their input does.
    with subprocess.Popen(["ip", "netns", "exec", host, *map(str, command)], stdin=subprocess.PIPE, **options) as child:
        try:
            yield child
        finally:
            child.kill()


def wait_until(is_ready: Callable[[], bool], what: str) -> None:
    deadline = time.monotonic() + 20
    while not is_ready():
        if time.monotonic() > deadline:
            sys.exit(f"{what} did not start.")
        time.sleep(0.05)


@contextlib.contextmanager
def two_hosts() -> Iterator[list[str]]:
    hosts = [f"deepspeed-ext-{os.getpid()}-{rank}" for rank in range(2)]
    with contextlib.ExitStack() as stack:
        for host, address in zip(hosts, ADDRESSES, strict=True):
            subprocess.run(["ip", "netns", "add", host], check=True)
            stack.callback(subprocess.run, ["ip", "netns", "delete", host])
            set_up = ["link set lo up", f"tuntap add {TAP} mode tap", f"address add {address}/24 dev {TAP}"]
            for command in [*set_up, f"link set {TAP} up"]:
                subprocess.run(["ip", "-netns", host, *command.split()], check=True)
        hub = Path(stack.enter_context(tempfile.TemporaryDirectory()), "hub")
        quiet = {"stdout": subprocess.DEVNULL}
        stack.enter_context(running(hosts[0], "vde_switch", "--hub", "--tap", TAP, "--sock", hub, **quiet))
        wait_until((hub / "ctl").exists, "vde_switch")
        stack.enter_context(running(hosts[1], "wirefilter", "-v", f"{hub}:tap://{TAP}", "-d", DELAY_MS, **quiet))
        show = ["ip", "-netns", hosts[1], "link", "show", TAP]
        wait_until(lambda: b"LOWER_UP" in subprocess.check_output(show), "wirefilter")
        yield hosts


def launch() -> None:
    if os.geteuid() != 0 or not all(map(shutil.which, ["ip", "vde_switch", "wirefilter"])):
        sys.exit("This benchmark needs root, and: apt-get install iproute2 vde-switch vde-wirefilter")
    environment = os.environ | {"MASTER_ADDR": ADDRESSES[0], "MASTER_PORT": "29500", "GLOO_SOCKET_IFNAME": TAP}
    environment |= {"WORLD_SIZE": "2", "LOCAL_RANK": "0", "DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "benchmarks.latency", *sys.argv[1:]]
    with two_hosts() as hosts, contextlib.ExitStack() as stack:
        ranks = [
            stack.enter_context(running(host, *command, env=environment | {"RANK": str(rank)}))
            for rank, host in enumerate(hosts)
        ]
        while not any(codes := [rank.poll() for rank in ranks]) and None in codes:
            time.sleep(0.2)
    sys.exit(any(codes))


def measure() -> None:
    import importlib

    import torch
    import torch.distributed as dist

    from .measuring import interleaved, report, save
    from .trainers import SIZES, Trainer, compare_steps, start

    def round_trip() -> None:
        for sender in range(2):
            (dist.send if dist.get_rank() == sender else dist.recv)(torch.zeros(1), 1 - dist.get_rank())

    # DeepSpeed's all-reduce through shared memory would go round the link.
    importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None
    start()
    SIZES["narrow"] = NARROW
    rows = compare_steps({name: Trainer(name, "narrow") for name in ENGINES}, rounds=15, title="latency")
    rows |= interleaved({"one message and its answer": round_trip}, rounds=50)
    report(f"Step with {DELAY_MS} ms of delay each way", rows)
    save({f"{DELAY_MS} ms": rows})
    dist.barrier()


if __name__ == "__main__":
    measure() if "RANK" in os.environ else launch()
