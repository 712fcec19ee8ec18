"""How well the report finds corrupt rows: a LoRA fine-tuning of SmolLM2 under TRL, with 4 of them among 160.

Each run is examples/find_bad_data.py on one rank. Clean runs show how often the report cries wolf.
"""

import concurrent.futures
import json
import os
import subprocess
import sys
from pathlib import Path

from deepspeed_ext.monitor.history import read_history
from deepspeed_ext.monitor.outliers import find_spikes, rank_samples

from .measuring import report, save

FOLDER = Path("out/bad_data")
EXAMPLE = Path(__file__).parents[1] / "examples" / "find_bad_data.py"
CORRUPT_SEEDS, CLEAN_SEEDS = range(3), range(3, 4)


def train(layout: str, seed: int) -> Path:
    """A run that is there already is only read again."""
    if not (folder := FOLDER / f"{layout}-{seed}").joinpath("planted.json").exists():
        options = [f"--seed={seed}", f"--out={folder}", f"--corrupt={4 * (seed in CORRUPT_SEEDS)}"]
        monitor = [f"--set=monitor.{key}" for key in ("samples=3", "sample_tokens=128", f"path={folder}/grads.jsonl")]
        launch = [sys.executable, EXAMPLE.parents[1] / "scripts" / "launch", "1", EXAMPLE]
        command = ["run", *monitor, "--", *launch, *options, *["--packing"] * (layout == "packed")]
        subprocess.run([sys.executable, "-m", "deepspeed_ext.cli", *command], check=True, stdout=subprocess.DEVNULL)
    return folder


def judge(folders: list[Path]) -> dict[str, dict[str, float]]:
    rows: dict[str, dict[str, float]] = {"all": {"planted": 0, "listed": 0}, "clean": {"steps": 0, "spikes": 0}}
    for folder in folders:
        run, planted = read_history(folder / "grads.jsonl").runs[-1], json.loads((folder / "planted.json").read_text())
        listed = [list(each.sample.tokens) for each in rank_samples(run)[:10]]
        for kind, ids in planted:
            for row in (rows["all"], rows.setdefault(kind, {"planted": 0, "listed": 0})):
                row["planted"] += 1
                row["listed"] += any(tokens[:8] == ids[:8] for tokens in listed)
        if not planted:
            rows["clean"]["steps"] += len(run.steps)
            rows["clean"]["spikes"] += int(find_spikes(run).flagged.any(axis=1).sum())
    return rows


def main() -> None:
    seeds = [*CORRUPT_SEEDS, *CLEAN_SEEDS]
    with concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as pool:
        runs = {layout: pool.map(train, [layout] * len(seeds), seeds) for layout in ("padded", "packed")}
        results = {layout: judge(list(folders)) for layout, folders in runs.items()}
    for layout, rows in results.items():
        report(f"Bad data: {layout}", rows)
    save(results)


if __name__ == "__main__":
    main()
