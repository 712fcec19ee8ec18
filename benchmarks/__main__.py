"""Runs the benchmarks, each in processes of its own, and writes their figures as JSON."""

import argparse
import importlib.metadata
import importlib.util
import json
import os
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import cpuinfo
import torch

from deepspeed_ext.verify.launcher import run_program, run_ranks

RETURN_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": "16384"}
QUIET = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "PYTHONWARNINGS": "ignore"}
BRIEF = {"BENCH_ROUNDS": "0.3", "BENCH_CASES": "dense|lora"}
# Like -m, on the simulated device. The first import puts that on the path.
SIMULATED = """import benchmarks.timeline, runpy, simulated, sys
simulated.install()
runpy.run_module(sys.argv.pop(1), run_name="__main__")"""
NAMES = [
    "kernels",
    "step",
    "update",
    "host_time",
    "paths",
    "memory",
    "reads",
    "accumulation",
    "overheads",
    "probe",
    "scaling",
    "muon",
    "per_sample",
    "checkpoints",
    "interfaces",
    "timeline",
    "nvme",
    "bad_data",
    "verdict",
    "latency",
]
DEFAULT_NAMES = NAMES[:-4]  # of the others, one needs libaio, two download models and one needs root


def launches(name: str, ranks: int, out: str) -> list[Callable[[], int]]:
    module = ["-m", f"benchmarks.{name}", out]
    if name in ("kernels", "host_time", "checkpoints", "timeline", "bad_data", "latency"):
        return [partial(run_program, module)]
    if name == "verdict":
        return [partial(run_ranks, module, [{}])]
    if name == "scaling":
        return [partial(run_program, [*module, str(size)]) for size in (8, 64, 512)]
    if name == "update":
        return update_launches(module)
    if name == "per_sample":
        return [partial(run_ranks, module, [each] * size) for size in (1, ranks) for each in ({}, RETURN_FREED_MEMORY)]
    if name == "interfaces":
        return [partial(run_ranks, module, [{}] * ranks), partial(run_program, module)]
    both = [{}, RETURN_FREED_MEMORY]
    environments = {"memory": [RETURN_FREED_MEMORY], "probe": both, "nvme": both}.get(name, [{}])
    return [partial(run_ranks, module, [environment] * ranks) for environment in environments]


def update_launches(module: list[str]) -> list[Callable[[], int]]:
    """On one rank, which beside a GPU has all the host's cores."""
    on_gpu = torch.cuda.is_available()
    cores = {"OMP_NUM_THREADS": str(len(os.sched_getaffinity(0)))} if on_gpu else {}
    parts = [([*module, part], cores) for part in ["time", "kernel", *["rivals"] * on_gpu]]
    parts.append(([*module, "peak"], cores | RETURN_FREED_MEMORY))
    parts.append(([*(module if on_gpu else ["-c", SIMULATED, *module[1:]]), "host"], cores | RETURN_FREED_MEMORY))
    return [partial(run_ranks, arguments, [environment]) for arguments, environment in parts]


def machine_name() -> str:
    """Virtual machines give many CPUs one brand, so the name has the model's numbers too."""
    cpu = cpuinfo.get_cpu_info()
    numbers = ", ".join(f"{key} {cpu[key]}" for key in ("family", "model", "stepping") if key in cpu)
    host = f"{cpu['brand_raw']}{f' ({numbers})' if numbers else ''}, {len(os.sched_getaffinity(0))} cores"
    return f"{torch.cuda.get_device_name()}, {host}" if torch.cuda.is_available() else host


def run(name: str, ranks: int) -> dict:
    cases: dict = {}
    with tempfile.NamedTemporaryFile() as out:
        for launch in launches(name, ranks, out.name):
            if status := launch():
                sys.exit(f"The benchmark {name} failed with status {status}.")
            for case, rows in json.loads(Path(out.name).read_text()).items():
                for row, figures in rows.items():
                    rounded = {key: float(f"{value:.4g}") for key, value in figures.items()}
                    cases.setdefault(case, {}).setdefault(row, {}).update(rounded)
    return cases


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help=f"some of {', '.join(NAMES)}; all but the last four by default"
    )
    parser.add_argument("--out", type=Path, default=Path("out/bench"), help="for results.json and step.png")
    parser.add_argument("--ranks", type=int, help="by default one for each GPU, or 2 on the CPU")
    parser.add_argument("--brief", action="store_true", help="fewer rounds, and only the short cases of step")
    options = parser.parse_args()
    if unknown := set(options.names) - set(NAMES):
        parser.error(f"no benchmark is named {', '.join(unknown)}")

    on_gpu = torch.cuda.is_available()
    ranks = options.ranks or (torch.cuda.device_count() if on_gpu else 2)
    os.environ.update(QUIET | (BRIEF if options.brief else {}))
    path = options.out / "results.json"
    versions = {name: importlib.metadata.version(name) for name in ("torch", "deepspeed", "transformers", "peft")}
    setting = {"hardware": machine_name(), "ranks": ranks, "versions": versions}
    earlier = json.loads(path.read_text()) if path.exists() else {}
    results = earlier if all(earlier.get(key) == value for key, value in setting.items()) else setting
    options.out.mkdir(parents=True, exist_ok=True)
    for number, name in enumerate(names := options.names or DEFAULT_NAMES, start=1):
        print(f"\n=== {name} ({number} of {len(names)}) ===", flush=True)
        results[name] = run(name, ranks)
        path.write_text(json.dumps(results, indent=1) + "\n")
        if name == "step" and importlib.util.find_spec("matplotlib"):
            from . import chart

            chart.draw(results, options.out / "step.png")
    print(f"\nThe figures are in {path}")


if __name__ == "__main__":
    main()
