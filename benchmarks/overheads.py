"""What the monitor and the checks between ranks add to a stage-3 step.

Both are far smaller than the noise between two steps, so they are timed where they run. A check also waits for the
slower rank, so it is timed twice: in the step, and back to back.
"""

import statistics
import tempfile
import time

from deepspeed_ext.comm.ops import Kind, Op
from deepspeed_ext.gradients.statistics import measure

from .measuring import finish_device_work, interleaved, report, save
from .trainers import Trainer, start


def spy_on(owner, name: str) -> list[float]:
    """Returns the list that gains each call's duration."""
    method, durations = getattr(owner, name), []

    def timed(*arguments):
        begin = time.perf_counter()
        result = method(*arguments)
        finish_device_work()
        durations.append(time.perf_counter() - begin)
        return result

    setattr(owner, name, timed)
    return durations


def overheads(kind: str, folder: str) -> dict[str, dict[str, float]]:
    trainer = Trainer("ours 3", kind, monitor={"every": 1, "path": f"{folder}/{kind}.jsonl"})
    training = trainer.engine._training
    begun, finished = (spy_on(training.recorder, name) for name in ("begin", "finish"))
    for _ in range(3):  # the schedule settles
        trainer.step()
    rank_sync = training.comm.rank_sync
    exchanges = spy_on(rank_sync.hosts, "union")
    rows = interleaved({"step": trainer.step}, rounds=40, warmup=1, title=kind)
    del rank_sync.hosts.union
    step_ms, rounds = rows["step"]["median_ms"], rows["step"]["samples"] + 1
    count, in_step_ms = round(len(exchanges) / rounds), 1e3 * sum(exchanges) / rounds

    records = [sum(halves) for halves in zip(begun, finished, strict=True)]
    trainer.engine.backward(trainer.loss())
    stores = list(training.stage.stores.values())
    parts = {
        "plain pass": lambda: measure(stores, training.comm, detailed=False),
        "detailed pass": lambda: measure(stores, training.comm, detailed=True),
        "checks": lambda: [rank_sync.check(Op(Kind.START)) for _ in range(count)],
    }
    cost = {name: row["median_ms"] for name, row in interleaved(parts, rounds=40).items()}
    monitor_ms = 1e3 * statistics.median(records) + max(cost["detailed pass"] - cost["plain pass"], 0)
    rows["monitor"] = {"ms": monitor_ms, "share_of_step": monitor_ms / (step_ms - monitor_ms)}
    rows["checks"] = {"count": count, "ms": cost["checks"], "share_of_step": cost["checks"] / step_ms}
    rows["checks, with waiting"] = {"ms": in_step_ms, "share_of_step": in_step_ms / step_ms}
    trainer.destroy()
    return rows


def main() -> None:
    start()
    with tempfile.TemporaryDirectory() as folder:
        results = {kind: overheads(kind, folder) for kind in ("dense", "lora")}
    for kind, rows in results.items():
        report(f"Overheads: {kind}", rows)
    save(results)


if __name__ == "__main__":
    main()
