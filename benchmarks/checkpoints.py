"""A save and a load beside DeepSpeed's, and a load on other ranks beside its conversion and load.

It starts its own ranks: two save, and then one loads. It writes to the temporary folder, which TMPDIR chooses.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import deepspeed
import torch
import torch.distributed as dist

import deepspeed_ext
from deepspeed_ext.checkpoint.file_system import sync
from deepspeed_ext.checkpoint.saved import Saved
from deepspeed_ext.verify.launcher import run_ranks
from deepspeed_ext.verify.model import Size, Transformer

from .measuring import DEVICE, IS_FIRST, interleaved, quantiles, report, save, take_turns

SIZES = {"usual": Size(width=512, layers=8, length=8), "ten times": Size(width=1024, layers=20, length=8)}


def start(package: Any, size: Size, **config: Any) -> Any:
    model = Transformer(size)
    config |= {"train_micro_batch_size_per_gpu": 2, "zero_optimization": {"stage": 3, "reduce_bucket_size": 1e7}}
    return package.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)[0]


def seconds_of(work: Any) -> float:
    begin = time.perf_counter()
    work()
    return time.perf_counter() - begin


def saving(size: Size, folder: Path) -> dict[str, dict[str, float]]:
    stock, ours = start(deepspeed, size), start(deepspeed_ext, size)
    for engine in (stock, ours):
        engine.backward(engine(size.tokens(0, dist.get_rank()).to(DEVICE)))
        engine.step()

    def stock_and_sync() -> None:
        stock.save_checkpoint(folder / "stock", "last")
        sync(*(folder / "stock" / "last").glob(f"*rank_{dist.get_rank()}_*"))
        dist.barrier()

    def into_a_new_folder(name: str, work: Any) -> float:
        """As under a new tag. Over an old one, DeepSpeed would destroy it first, and so get its memory."""
        if IS_FIRST:
            shutil.rmtree(folder / name, ignore_errors=True)
        dist.barrier()
        return seconds_of(work)

    saves = {
        "stock save, synced": partial(into_a_new_folder, "stock", stock_and_sync),
        "our save": partial(into_a_new_folder, "ours", lambda: ours.save_checkpoint(folder / "ours", "last")),
    }

    def load_unchecked() -> None:
        with mock.patch.object(Saved, "check_for_damage", return_value=None):
            ours.load_checkpoint(folder / "stock")

    loads = {
        "stock load, same ranks": lambda: stock.load_checkpoint(folder / "stock"),
        "our load, same ranks": lambda: ours.load_checkpoint(folder / "stock"),
        "our load, same ranks, unchecked": load_unchecked,
    }
    rounds = 7 if size == SIZES["usual"] else 3
    rows = {name: quantiles(times) for name, times in take_turns(saves, rounds, 1, times_itself=True).items()}
    rows |= interleaved(loads, rounds, warmup=1)
    rows["our save"]["parameters"] = sum(param.ds_numel for param in ours.parameters())
    return rows


def loading(size: Size, folder: Path) -> dict[str, dict[str, float]]:
    """Both start with the files in the page cache. The conversion's time includes starting Python."""
    places = [f"--input_folder={folder}/stock/last", f"--output_folder={folder}/stock/universal"]
    command = [sys.executable, "-m", "deepspeed.checkpoint.ds_to_universal", *places, "--inject_missing_state"]
    conversion = seconds_of(lambda: subprocess.run(command, check=True, capture_output=True))
    stock, ours = start(deepspeed, size, checkpoint={"load_universal": True}), start(deepspeed_ext, size)
    return {
        "stock conversion": {"ms": 1e3 * conversion},
        "stock load": {"ms": 1e3 * seconds_of(lambda: stock.load_checkpoint(folder / "stock", "universal"))},
        "our load": {"ms": 1e3 * seconds_of(lambda: ours.load_checkpoint(folder / "stock", "last"))},
    }


def main() -> None:
    if "RANK" in os.environ:
        job, case, folder = sys.argv[1:]
        deepspeed.init_distributed()
        rows = {"saving": saving, "loading": loading}[job](SIZES[case], Path(folder))
        if IS_FIRST:
            Path(folder, f"{job}.json").write_text(json.dumps(rows))
        return
    results: dict[str, dict[str, Any]] = {case: {} for case in SIZES}
    for case, rows in results.items():
        with tempfile.TemporaryDirectory() as folder:
            for job, ranks in (("saving", 2), ("loading", 1)):
                if status := run_ranks(["-m", __spec__.name, job, case, folder], [{}] * ranks):
                    sys.exit(status)
                rows |= json.loads(Path(folder, f"{job}.json").read_text())
        report(f"Checkpoints: {case}", rows)
    save(results)


if __name__ == "__main__":
    main()
