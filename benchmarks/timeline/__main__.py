"""Records each engine's steady updates of a Llama-8B on the simulated device, and replays them on a timing model."""

import argparse
import collections
import dataclasses
import itertools
import json
import multiprocessing
from pathlib import Path

from .counts import count, with_phases
from .record import RECORDED_UPDATES, Case, Record, prepare, record
from .replay import Machine, Update, replay

LEGEND = """
Counted
  exchanges       blocking exchanges between hosts per micro-step: log2(GPUs) rounds of sends, or a call of the store
  collectives     per micro-step
  gather_lead     matrix products between a gather's start and the wait for it, median
  compute_waits   the host's waits for the compute stream, in one forward and backward
  side_waits      the same for other streams
  step_waits      the host's waits in the step
  peak_gib        allocated on the device
  races           that the simulated device reports
Modelled
  held_gib        the peak, with the freed memory that record_stream holds back
  host_ms         the host's own code per update, in proportion to its CPU time here
  micro_step_ms   forward and backward, until their reductions and copies are over
  fast_host_ms    the same if the host's own code took no time
  update_ms       the whole update"""


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, epilog=LEGEND, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", nargs="?", type=Path, help="a file for the figures as JSON")
    parser.add_argument("--stages", nargs="+", type=int, choices=range(4), default=[0, 2, 3])
    parser.add_argument("--gpus", nargs="+", type=int, default=[8, 256])
    parser.add_argument("--offload", nargs="+", choices=["no", "yes"], default=["no", "yes"])
    parser.add_argument("--engines", nargs="+", choices=["ours", "stock"], default=["ours", "stock"])
    parser.add_argument("--micro-steps", type=int, default=1, help="per update")
    parser.add_argument("--recordings", type=int, default=2, help="of each case, of which the fastest counts")
    parser.add_argument("--every-rank", action="store_true", help="replay all ranks together, not rank 0 alone")
    parser.add_argument("--explain", action="store_true", help="show where the time goes, the waits and the races")
    constants = ", ".join(field.name for field in dataclasses.fields(Machine)[:-2])
    parser.add_argument("--set", nargs="+", default=[], metavar="NAME=VALUE", help=f"change some of: {constants}")
    return parser.parse_args()


def record_apart(case: Case, times: int) -> Record:
    """The fastest of several. DeepSpeed keeps its process groups for good, so each gets a fresh process."""
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        return min((pool.apply(record, [case]) for _ in range(times)), key=Record.host_seconds)


def explain(update: Update, first: Record) -> None:
    for cause, seconds in update.spent.most_common():
        if seconds >= 0.5e-3:
            print(f"    {1e3 * seconds:8.1f} ms  {cause}")
    blocking = ("host wait", "host receive", "store call")
    waits = ((phase, e.name or e.kind, e.where) for phase, e in with_phases(first.entries) if e.kind in blocking)
    for (phase, name, where), times in collections.Counter(waits).most_common(8):
        print(f"    {times / RECORDED_UPDATES:8.0f} x   {phase}: {name} at {where}")
    for fault in first.faults[:3]:
        print(fault)


def main() -> None:
    options = parse()
    prepare()
    machine = Machine(**{name: float(value) for name, value in (change.split("=") for change in options.set)})
    machine = machine.calibrated(record_apart(Case("plain"), 2 * options.recordings))
    print(LEGEND, "\n\n" + ", ".join(f"{name} {value:.3g}" for name, value in vars(machine).items()) + "\n")
    results: dict[str, dict[str, dict[str, float]]] = collections.defaultdict(dict)
    for stage, offload, gpus, engine in itertools.product(
        options.stages, options.offload, options.gpus, options.engines
    ):
        if stage == 0 and offload == "yes":
            continue
        case = Case(engine, stage, offload == "yes", gpus, options.micro_steps)
        ranks = range(gpus if options.every_rank else 1)
        records = [record_apart(dataclasses.replace(case, rank=rank), options.recordings) for rank in ranks]
        update = replay(machine, records)
        with_fast_host = replay(dataclasses.replace(machine, host_time_factor=0.0), records)
        row = count(case, records[0]) | {
            "held_gib": update.held_bytes / 2**30,
            "host_ms": 1e3 * update.host,
            "micro_step_ms": 1e3 * update.passes / case.micro_steps,
            "fast_host_ms": 1e3 * with_fast_host.passes / case.micro_steps,
            "update_ms": 1e3 * update.seconds,
        }
        if not results:
            print(" " * 33, *row)
        title = f"stage {stage}{', offload' * case.offload}, {gpus} GPU{'s' * (gpus > 1)}"
        results[title][engine] = row
        print(f"{title:27} {engine:5}", *(f"{round(value, 1):{len(key)}g}" for key, value in row.items()), flush=True)
        if options.explain:
            explain(update, records[0])
    if options.out:
        options.out.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
