"""Runs the plan, and words it."""

import argparse
import contextlib
import json
import logging
import os
import sys
import warnings
from collections.abc import Callable
from typing import Any

from ..log import escaped, printable, size

_TIGHT = 0.9  # of the GPU's memory


def add_plan_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a Hugging Face name or folder, or MODULE:FUNCTION")
    add("--config", required=True, metavar="FILE", help="your DeepSpeed config")
    add("--gpus", required=True, type=_up_to(1 << 14, int), metavar="N", help="on all nodes together")
    add("--tokens", required=True, type=_up_to(1 << 22, int), metavar="T", help="in one micro-batch, on one GPU")
    add("--lora", type=_up_to(1 << 14, int), metavar="RANK", help="train adapters on all linear layers")
    add("--checkpointing", action="store_true", help="recompute each layer's activations")
    add("--gpu-memory", type=_up_to(1 << 20, float), metavar="GIB", help="say whether it fits, and what would make it")
    add("--json", action="store_true", help="print the bytes as JSON")


def _up_to(most: int, kind: type) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not 0 < kind(text) <= most:
            raise argparse.ArgumentTypeError(f"must be above 0 and at most {most}")
        return kind(text)

    return number


def plan(options: argparse.Namespace) -> str:
    """It changes torch and DeepSpeed for good, so the process can do nothing else."""
    os.environ.update(DS_ACCELERATOR="cpu", CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
    logging.disable(logging.WARNING)
    with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        figures = _figures(options)
    return json.dumps(figures, indent=2) if options.json else _words(figures, options)


def _figures(options: argparse.Namespace) -> dict[str, Any]:
    from ..verify.config import read
    from . import device
    from .changes import changes_to_fit
    from .job import Job, find_source
    from .trace import best_plan

    config = read(options.config)
    device.install()
    job = Job(find_source(options.model), config, options.gpus, options.tokens, options.lora, options.checkpointing)
    (settled, notes), found = job.settled(), best_plan(job)
    if found.untraced:
        notes.append(f"The model could not be traced, so the figures lack its activations: {found.untraced}")
    if found.guess:
        notes.append(
            f"The model's forward depends on values at {found.guess}. Those cannot be traced without weights and data, "
            "so its activations may differ."
        )
    figures: dict[str, Any] = found.bytes | {"notes": notes}
    figures["job"] = {
        "parameters": found.parameters,
        "trainable": found.trainable,
        "stage": settled.get("zero_optimization", {}).get("stage", 0),
        "dtype": str(job.dtype).removeprefix("torch."),
        "rows": job.rows,
        "length": job.length,
        "accumulation": settled["gradient_accumulation_steps"],
    }
    if found.untraced:
        figures["device"]["activations"] = figures["host"]["activations"] = None
    if options.gpu_memory:
        fits = found.peak <= (limit := int(options.gpu_memory * 2**30))
        changes, after = ([], found) if fits else changes_to_fit(job, found, limit)
        figures["fits"] = None if fits and found.untraced else fits
        figures["changes"] = changes
        figures["with_changes"] = {place: kinds["peak"] for place, kinds in after.bytes.items()}
    return figures


def _words(figures: dict[str, Any], options: argparse.Namespace) -> str:
    job = figures["job"]
    lines = [
        f"{printable(options.model)}: {job['parameters']:,} parameters, of which {job['trainable']:,} are trained.",
        f"One rank of {options.gpus}: stage {job['stage']}, {job['dtype']}, micro-batches of {job['rows']} x "
        f"{job['length']} tokens, {job['accumulation']} to an update{', checkpointing' * options.checkpointing}.",
        "",
        f"{'':12}{'GPU':>12}{'host':>12}",
    ]
    for kind in figures["device"]:
        cells = (figures[place][kind] for place in ("device", "host"))
        lines.append(f"{kind:12}" + "".join(f"{'?' if n is None else size(n) if n else '-':>12}" for n in cells))
    lines += ["", "Each kind is at its largest. They are not all so at once, so the peak can be below their sum."]
    lines += map(escaped, figures["notes"])
    if options.gpu_memory:
        lines += ["", *_verdict(figures, options.gpu_memory)]
    return "\n".join(lines)


def _verdict(figures: dict[str, Any], gib: float) -> list[str]:
    (peak, on_host), limit = figures["with_changes"].values(), int(gib * 2**30)
    lacks = " without its activations" * (figures["device"]["activations"] is None)
    if figures["fits"] is not False:
        lines = [f"It fits in {gib:g} GiB{lacks}, with {size(limit - peak)} to spare."]
    else:
        lines = [f"It does not fit in {gib:g} GiB."]
    if changes := figures["changes"]:
        outcome = f"make it fit{lacks}" if peak <= limit else "lower the peak, but not enough"
        lines[0] += f" These changes together {outcome}, the cheapest in speed first:"
        lines += [f"  {change}" for change in changes]
        lines.append(f"The peak is then {size(peak)} on the GPU, and {size(on_host)} on the host.")
    if peak > limit:
        lines.append("What is left is fewer tokens, --lora, more GPUs or larger ones.")
    elif peak > _TIGHT * limit:
        lines.append("That is tight: CUDA, NCCL and the allocator's gaps take memory too.")
    return lines
