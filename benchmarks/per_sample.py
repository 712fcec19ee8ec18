"""A step with per-sample norms or dot products beside a plain one, on 8 samples of 128 tokens per rank.

One rank runs stage 0, with Opacus's ghost clipping beside it. More run stage 3. With MALLOC_MMAP_THRESHOLD_ set it
measures memory, and otherwise time. BENCH_MODELS picks "dense" or "lora".
"""

import ctypes
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from opacus.grad_sample import GradSampleModuleFastGradientClipping

from .measuring import interleaved, memory_in_use, peak_memory, report, save
from .trainers import Trainer, start

SHAPE = (8, 128)
Runs = dict[str, Callable[[], object]]


def trainer_for(name: str, kind: str) -> Trainer:
    trainer = Trainer(name, kind)
    trainer.shape = SHAPE
    return trainer


def ours(kind: str, stage: int) -> tuple[Trainer, Runs]:
    trainer = trainer_for(f"ours {stage}", kind)
    engine, probes = trainer.engine, []

    def norms() -> torch.Tensor:
        with trainer.active(), engine.per_sample() as samples:
            engine.backward(trainer.loss())
        engine.step()
        return samples.global_norm()

    def dots() -> torch.Tensor:
        with trainer.active():
            if not probes:
                with engine.probe(trainer.params) as probe:
                    engine.backward(trainer.loss())
                probes.append(probe)
            with engine.per_sample(against=probes[0].grads) as samples:
                engine.backward(trainer.loss())
        engine.step()
        return samples.dot()

    return trainer, {"plain": trainer.step, "norms": norms, "norms and dots": dots}


def opacus(kind: str) -> tuple[Trainer, Runs]:
    """Only the first of ghost clipping's two backward passes, which gives the norms, and the same update."""
    trainer = trainer_for("no communication", kind)
    wrapped = trainer.model = GradSampleModuleFastGradientClipping(trainer.model, strict=False, use_ghost_clipping=True)

    def norms() -> torch.Tensor:
        with trainer.active():
            trainer.loss().backward()
        result = wrapped.get_norm_sample()
        torch.nn.utils.clip_grad_norm_(trainer.params, 1.0)
        trainer.optimizer.step()
        wrapped.zero_grad(set_to_none=True)
        return result

    return trainer, {"Opacus's ghost norms": norms}


def builders(kind: str) -> list[Callable[[], tuple[Trainer, Runs]]]:
    return [partial(ours, kind, 0), partial(opacus, kind)] if dist.get_world_size() == 1 else [partial(ours, kind, 3)]


def times(kind: str) -> dict[str, dict[str, float]]:
    """Processor time too, which other programs on the machine disturb far less."""
    built, spent = [build() for build in builders(kind)], defaultdict(list)

    def timed(name: str, run: Callable[[], object]) -> None:
        begin = time.process_time()
        run()
        spent[name].append(1e3 * (time.process_time() - begin))

    runs = {name: partial(timed, name, run) for _, own in built for name, run in own.items()}
    rows = interleaved(runs, rounds=5 if kind == "dense" else 9, warmup=1, title=kind)
    for name, row in rows.items():
        row["cpu_ms"] = statistics.median(spent[name][1:])
        row["time_ratio"] = row["median_ms"] / rows["plain"]["median_ms"]
        row["cpu_ratio"] = row["cpu_ms"] / rows["plain"]["cpu_ms"]
    for trainer, _ in built:
        trainer.destroy()
    return rows


def peaks(kind: str) -> dict[str, dict[str, float]]:
    rows: dict[str, dict[str, float]] = {}
    for build in builders(kind):
        memory_in_use()
        ctypes.CDLL(None).malloc_trim(0)
        before = memory_in_use()
        trainer, runs = build()
        for name, run in runs.items():
            run()
            ctypes.CDLL(None).malloc_trim(0)
            with peak_memory(rows.setdefault(name, {}), above=before):
                run()
        trainer.destroy()
        del trainer, runs, run
    return {name: row | {"memory_ratio": row["peak_mib"] / rows["plain"]["peak_mib"]} for name, row in rows.items()}


def main() -> None:
    start()
    setting = "one process" if dist.get_world_size() == 1 else "stage 3"
    compare = peaks if "MALLOC_MMAP_THRESHOLD_" in os.environ else times
    if compare is peaks:  # so that code and libraries are loaded before anything is counted
        trainer, runs = ours("lora", 0)
        trainer.shape = (2, 8)
        runs["norms"]()
        trainer.destroy()
        del trainer, runs
    results = {}
    for kind in os.environ.get("BENCH_MODELS", "dense,lora").split(","):
        results[f"{kind}, {setting}"] = rows = compare(kind)
        report(f"Per-sample gradients: {kind}, {setting}", rows)
    save(results)


if __name__ == "__main__":
    main()
