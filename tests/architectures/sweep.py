"""Trains each of transformers' architectures at stage 3, with DeepSpeed and with us, and compares with one process.

Each run is forked from this process, so it starts at once and can take nothing else down. The results are kept: with no
names, only the missing ones and our failures are run.
"""

import argparse
import collections
import gc
import importlib
import json
import multiprocessing.connection
import os
import shutil
import socket
import sys
import traceback
from pathlib import Path

os.environ.update(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu", HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1")

import deepspeed
import psutil
import tiny
import training
import transformers

ROOT = Path(__file__).parents[2]
COLUMNS = ("alone", "deepspeed", "ours")
SECONDS = 120


def in_child(job, log, pipe):
    with log.open("w") as file:
        os.dup2(file.fileno(), 1), os.dup2(file.fileno(), 2)
    phases = ["starting"]
    try:
        pipe.send({"passed": True, **(job(phases.append) or {})})
    except Exception as error:
        traceback.print_exc()
        message = " ".join(f"{type(error).__name__}: {error}".split())
        pipe.send({"passed": False, "phase": phases[-1], "error": message[:300]})
    multiprocessing.parent_process().join()  # the other rank may still need this one


def cpu_seconds(children):
    return sum(sum(psutil.Process(child.pid).cpu_times()[:2]) for child in children if child.is_alive())


def run_together(jobs):
    """Runs functions, keyed by their logs, in a process each. Returns the first failure, or else the last result."""
    fork, children = multiprocessing.get_context("fork"), {}
    for log, job in jobs.items():
        reader, writer = fork.Pipe(duplex=False)
        children[reader] = fork.Process(target=in_child, args=(job, log, writer))
        children[reader].start()
        writer.close()
    waiting, result = set(children), {"passed": True}
    try:
        while waiting and result["passed"]:
            before = cpu_seconds(children.values())
            if ready := multiprocessing.connection.wait(waiting, SECONDS):
                waiting.remove(ready[0])
                result = ready[0].recv()
            elif not before + 2 < cpu_seconds(children.values()) < 2 * SECONDS:  # or else the machine is just busy
                return {"passed": False, "phase": "any", "error": "it hung"}
        return result
    except EOFError:
        return {"passed": False, "phase": "any", "error": "it crashed"}
    finally:
        for child in children.values():
            child.kill()
            child.join()


def run(column, class_names, folder):
    if column == "alone":
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        return run_together({folder / "alone.log": lambda report: training.prepare(class_names, folder)})
    for earlier in folder.glob(f"{column}-*/"):
        shutil.rmtree(earlier)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]

    def job(rank):
        return lambda report: training.check_on_rank(column == "ours", rank, port, folder, report)

    return run_together({folder / f"{column}-{rank}.log": job(rank) for rank in range(training.RANKS)})


def result_in(folder, column):
    path = folder / f"{column}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def warm_up():
    """Does once what each child would do."""
    for name in ("llama", "t5", "llava", "detr"):
        importlib.import_module(f"transformers.models.{name}.modeling_{name}")
    for name in ("deepspeed.runtime.zero.muon.muon_optimizer", "deepspeed_ext.entry"):
        importlib.import_module(name)
    importlib.import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("llama")
    transformers.logging.disable_progress_bar()
    # That op serves inference only. It takes 45 s to build, and leaves its buffers in /dev/shm.
    importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None
    gc.collect()
    gc.freeze()  # DeepSpeed collects garbage for each engine


def summarize(folders):
    """Prints the counts. Returns the names of our failures."""
    built = {folder: result for folder in folders if (result := result_in(folder, "alone")).get("passed")}
    kinds = {"text": "input_ids", "images": "pixel_values", "sound": "input_values input_features"}
    counts = {kind: sum(bool({*keys.split()} & {*r["inputs"]}) for r in built.values()) for kind, keys in kinds.items()}
    counts["experts"] = sum(result["experts"] for result in built.values())
    print(f"\ntransformers {transformers.__version__}, DeepSpeed {deepspeed.__version__}")
    print(f"{len(built)} of {len(folders)} train in one process: {counts}")
    for column in COLUMNS[1:]:
        results = {folder.name: result for folder in built if (result := result_in(folder, column))}
        failures = {name: result for name, result in results.items() if not result["passed"]}
        phases = dict(collections.Counter(result["phase"] for result in failures.values()))
        print(f"{column}: {len(results) - len(failures)} of {len(results)} match one process. Failures in: {phases}")
    for name, result in failures.items():
        print(f"  {name}, {result['phase']}: {result['error']}")
    return list(failures)


def main():
    known = tiny.classes_by_architecture()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="folders of transformers.models to run again, or all")
    parser.add_argument("--columns", default=",".join(COLUMNS), help="some of %(default)s")
    parser.add_argument("--out", type=Path, default=ROOT / "out/architectures")
    options = parser.parse_args()
    if unknown := set(options.names) - {"all", *known}:
        parser.error(f"transformers has no architecture named {', '.join(sorted(unknown))}")
    names = list(known) if options.names in ([], ["all"]) else options.names
    out = options.out / f"transformers-{transformers.__version__}-deepspeed-{deepspeed.__version__}"
    warm_up()
    for name in names:
        for column in (column for column in COLUMNS if column in options.columns.split(",")):
            earlier = result_in(out / name, column)
            is_due = options.names or not earlier or (column == "ours" and not earlier["passed"])
            if is_due and (column == "alone" or result_in(out / name, "alone").get("passed")):
                result = run(column, known[name], out / name)
                (out / name / f"{column}.json").write_text(json.dumps(result))
                print(f"{name:32}{column:10}{result.get('error', 'passed')[:150]}", flush=True)
    documented = (ROOT / "docs/support.md").read_text()
    return any(f"`{name}`" not in documented for name in summarize([out / name for name in names]))


if __name__ == "__main__":
    sys.exit(main())
