"""Timing, traffic and memory, on CPU and GPU alike."""

import contextlib
import gc
import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if ON_GPU else torch.device("cpu")
if ON_GPU:
    torch.cuda.set_device(DEVICE)
IS_FIRST = os.environ.get("RANK", "0") == "0"
ROUNDS = float(os.environ.get("BENCH_ROUNDS", 1))  # scales every repeat count


def say(text: str) -> None:
    if IS_FIRST:
        print(text, flush=True)


def finish_device_work() -> None:
    if ON_GPU:
        torch.cuda.synchronize()


def quantiles(seconds: list[float]) -> dict[str, float]:
    cuts = statistics.quantiles(seconds, n=10, method="inclusive")
    return {"p10_ms": 1e3 * cuts[0], "median_ms": 1e3 * cuts[4], "p90_ms": 1e3 * cuts[8], "samples": len(seconds)}


def interleaved(
    runs: dict[str, Callable[[], Any]], rounds: int, warmup: int = 3, title: str = ""
) -> dict[str, dict[str, float]]:
    return {name: quantiles(seconds) for name, seconds in take_turns(runs, rounds, warmup, title).items()}


def take_turns(
    runs: dict[str, Callable[[], Any]], rounds: int, warmup: int, title: str = "", times_itself: bool = False
) -> dict[str, list[float]]:
    """The seconds of each round. The order rotates, so that drift hits all alike. A run may return its own time."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    names, rounds = list(runs), max(round(rounds * ROUNDS), 2)
    has_peers = dist.is_initialized() and dist.get_backend() != "fake"
    for number in range(-warmup, rounds):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            if has_peers:
                dist.barrier()
            finish_device_work()
            start = time.perf_counter()
            own_time = runs[name]()
            finish_device_work()
            if number >= 0:
                times[name].append(own_time if times_itself else time.perf_counter() - start)
        if number == -1:
            gc.collect()
            gc.freeze()  # or each engine would pay for collecting the others' objects
        if title and IS_FIRST and sys.stdout.isatty():
            print(f"\r{title}: round {max(number + 1, 0)} of {rounds}", end="\r", flush=True)
    gc.unfreeze()
    return times


class Traffic(TorchDispatchMode):
    """This rank's communication calls, and the bytes that it sends if each collective sends the least it can."""

    def __init__(self) -> None:
        super().__init__()
        self.calls, self.bytes = 0, 0.0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operator.__name__
        if operator.namespace == "c10d" and not name.startswith(("recv", "barrier")):
            largest = max(
                sum(tensor.nbytes for tensor in tree_leaves(arg) if isinstance(tensor, torch.Tensor)) for arg in args
            )
            others = 1 - 1 / dist.get_world_size()
            self.calls += 1
            self.bytes += largest * (1 if name.startswith("send") else 2 * others if "allreduce" in name else others)
        return operator(*args, **(kwargs or {}))


def traffic_of(run: Callable[[], object]) -> dict[str, float]:
    """Averaged over the ranks."""
    with Traffic() as traffic:
        run()
    totals = torch.tensor([traffic.calls, traffic.bytes], dtype=torch.float64, device=DEVICE)
    dist.all_reduce(totals)
    calls, sent = (totals / dist.get_world_size()).tolist()
    return {"collectives": calls, "sent_mib": sent / 2**20}


def memory_in_use() -> int:
    gc.collect()
    return torch.cuda.memory_allocated() if ON_GPU else _status("VmRSS")


@contextlib.contextmanager
def peak_memory(result: dict[str, float], above: int) -> Iterator[None]:
    """The largest over the ranks. On a CPU it is resident memory, and malloc must be told to give pages back."""
    gc.collect()
    torch.cuda.reset_peak_memory_stats() if ON_GPU else Path("/proc/self/clear_refs").write_text("5")
    yield
    peak = torch.tensor([(torch.cuda.max_memory_allocated() if ON_GPU else _status("VmHWM")) - above], device=DEVICE)
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    result["peak_mib"] = peak.item() / 2**20


def _status(field: str) -> int:
    (line,) = [line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field)]
    return 1024 * int(line.split()[1])


def report(title: str, rows: dict[str, dict[str, float]]) -> None:
    say(f"\n{title}")
    for name, row in rows.items():
        figures = ", ".join(f"{key} {value:.4g}" for key, value in row.items() if key != "samples")
        say(f"  {name:28} {figures}")


def save(results: dict[str, Any]) -> None:
    """To the file that the command line names."""
    if IS_FIRST and len(sys.argv) > 1:
        Path(sys.argv[1]).write_text(json.dumps(results))
