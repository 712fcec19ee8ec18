"""The update on one rank, in bf16 and with clipping that bites, beside the least that Adam's memory traffic can take.

The arguments are the file for the figures, a part ("time", "kernel", "peak", "host" or "rivals"), and optionally the
cases to run. "host" and "rivals" need a GPU or the simulated device.
"""

import ctypes
import logging
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import deepspeed
import psutil
import torch
from deepspeed.ops.adam import DeepSpeedCPUAdam

import deepspeed_ext
from deepspeed_ext.ops.adam import AdamOptions, Piece, moments_like, table_of
from deepspeed_ext.ops.kernels import kernels_for

from .measuring import (
    DEVICE,
    ON_GPU,
    finish_device_work,
    interleaved,
    memory_in_use,
    peak_memory,
    quantiles,
    report,
    save,
    say,
    take_turns,
)

PACKAGES = {"stock": deepspeed, "ours": deepspeed_ext}
BUCKET = 5_000_000


class Shape(NamedTuple):
    blocks: int
    layers: int  # in a block
    inputs: int
    outputs: int

    @property
    def numel(self) -> int:
        return self.blocks * self.layers * self.inputs * self.outputs


DENSE, LORA = Shape(24 if ON_GPU else 6, 4, 2048, 2048), Shape(32, 14, 1024, 8)


class Case(NamedTuple):
    stage: int
    shape: Shape = DENSE
    offload: bool = False
    cpu_adam: bool = False


CASES = {
    **{f"stage {stage}": Case(stage) for stage in (2, 3)},
    **{f"stage {stage}, offload, CPUAdam": Case(stage, offload=True, cpu_adam=True) for stage in (2, 3)},
    **{f"stage {stage}, offload": Case(stage, offload=True) for stage in (2, 3)},
    **{f"stage {stage}, 448 tensors": Case(stage, LORA) for stage in (2, 3)},
    **{f"stage {stage}, 4480 tensors": Case(stage, LORA._replace(blocks=320)) for stage in (2, 3)},
}


class SideBySide(torch.nn.ModuleList):
    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return sum(module(inputs).sum(dtype=torch.float32) for module in self)


class Trainer:
    def __init__(self, package: Any, case: Case, tokens: int = 1, ratio: float = 1.0, **zero: Any) -> None:
        blocks, layers, inputs, outputs = case.shape
        model = SideBySide(
            SideBySide(torch.nn.Linear(inputs, outputs, bias=False, dtype=torch.bfloat16) for _ in range(layers))
            for _ in range(blocks)
        )
        zero |= {"stage": case.stage, "reduce_bucket_size": BUCKET}
        if case.offload:
            zero["offload_optimizer"] = {"device": "cpu", "pin_memory": True, "ratio": ratio}
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_clipping": 1.0,
            "bf16": {"enabled": True},
            "zero_force_ds_cpu_optimizer": False,
            "zero_optimization": zero,
            "deepspeed_ext": {"kernels": "native"},
        }
        params = list(model.to(DEVICE).parameters())
        optimizer = DeepSpeedCPUAdam(params, 1e-4) if case.cpu_adam else torch.optim.AdamW(params, 1e-4, fused=True)
        self.engine = package.initialize(model=model, optimizer=optimizer, config=config)[0]
        self.inputs = torch.randn(tokens, inputs, dtype=torch.bfloat16).to(self.engine.device)

    def step(self, after_backward: Callable[[], object] = finish_device_work) -> float:
        """Returns the seconds that `engine.step()` took."""
        self.engine.backward(self.engine(self.inputs))
        after_backward()
        start = time.perf_counter()
        self.engine.step()
        finish_device_work()
        return time.perf_counter() - start

    def destroy(self) -> None:
        assert self.engine.was_step_applied() and self.engine.get_global_grad_norm() > 1, "nothing was clipped"
        self.engine.destroy()
        vars(self).clear()


def floor(numel: int, device: torch.device) -> Callable[[], float]:
    """Plain passes over what Adam must move: three fp32 tensors read and written, one bf16 read and one written."""
    states = [torch.ones(numel, device=device) for _ in range(3)]
    grad, weight = (torch.ones(numel, dtype=torch.bfloat16, device=device) for _ in range(2))

    def run() -> float:
        start = time.perf_counter()
        for state in states:
            state.neg_()
        weight.copy_(grad)
        finish_device_work()
        return time.perf_counter() - start

    return run


def step_time(case: Case) -> dict[str, dict[str, float]]:
    is_slow = case.stage == 3 and case.shape.blocks > LORA.blocks  # DeepSpeed's passes take over a minute
    trainers = {name: Trainer(PACKAGES[name], case) for name in (["ours"] if is_slow else PACKAGES)}
    runs = {name: trainer.step for name, trainer in trainers.items()}
    runs["floor"] = floor(case.shape.numel, torch.device("cpu") if case.offload else DEVICE)
    rows = {name: quantiles(times) for name, times in take_turns(runs, 7, warmup=2, times_itself=True).items()}
    for name, trainer in trainers.items():
        rows[name]["times_floor"] = rows[name]["median_ms"] / rows["floor"]["median_ms"]
        trainer.destroy()
    return rows


def peak_bytes(package: Any, case: Case) -> dict[str, float]:
    """For each parameter, in forward, backward and step. On a CPU that is resident memory."""
    before = trimmed(memory_in_use)
    trainer, peak = Trainer(package, case), {}
    trainer.step()
    trimmed(memory_in_use)
    with peak_memory(peak, above=before):
        trainer.step()
    trainer.destroy()
    return {"peak_bytes": peak["peak_mib"] * 2**20 / case.shape.numel}


def host_bytes(package: Any, case: Case) -> dict[str, float]:
    """For each parameter, what the host holds between backward and step."""

    def held() -> int:
        memory_in_use()
        return psutil.Process().memory_info().rss - (0 if ON_GPU else torch.accelerator.memory_allocated())

    before = trimmed(held)
    trainer, samples = Trainer(package, case), []
    for _ in range(2):
        trainer.step(lambda: samples.append(trimmed(held)))
    trainer.destroy()
    return {"host_bytes": (samples[-1] - before) / case.shape.numel}


def trimmed(measure: Callable[[], int]) -> int:
    measure()
    ctypes.CDLL(None).malloc_trim(0)
    return measure()


def kernel_alone() -> dict[str, dict[str, float]]:
    """It moves 30 bytes for each element, as it also reads the weight. The copy moves 8."""
    master = torch.randn(DENSE.numel, device=DEVICE)
    lists = [[tensor] for tensor in (master, *moments_like(master), master.bfloat16(), master.bfloat16())]
    table, options = table_of([Piece(DENSE.numel, 0, 0, 0, 0, 0, 0)]), AdamOptions(1e-4, 0.9, 0.999, 1e-8, 0.01, True)
    kernels, steps, copy = kernels_for(DEVICE, "native"), torch.ones(1), torch.empty_like(master)
    runs = {
        "ours": lambda: kernels.adam(table, steps, *lists, 0.5, options),
        "plain copy": lambda: copy.copy_(master),
        "floor": floor(DENSE.numel, DEVICE),
    }
    rows = interleaved(runs, rounds=15)
    rows["ours"]["times_floor"] = rows["ours"]["median_ms"] / rows["floor"]["median_ms"]
    rows["ours"]["share_of_copy_bandwidth"] = 30 / 8 * rows["plain copy"]["median_ms"] / rows["ours"]["median_ms"]
    return rows


def offloaded_steps() -> dict[str, dict[str, float]]:
    """Forward, backward and step. Reflow's work runs on into the next step, so the engines cannot take turns."""
    case, rows = CASES["stage 3, offload, CPUAdam"], {}
    rivals = {"ZeRO-Offload": {}, "Offload++": {"ratio": 0.5}, "Reflow": {"reflow": {}}}
    for name, settings in {"ours": {}, **rivals}.items():
        try:
            package = deepspeed if name in rivals else deepspeed_ext
            trainer = Trainer(package, case, 4096 if ON_GPU else 1, sub_group_size=DENSE.numel // 8, **settings)
            rows |= interleaved({name: lambda trainer=trainer: trainer.step(lambda: None)}, rounds=10)
            trainer.engine.destroy()
        except Exception as error:
            if name not in rivals:
                raise
            say(f"{name} did not run: {error!r}")
    return rows


def main() -> None:
    part, chosen = sys.argv[2], sys.argv[3:] or list(CASES)
    deepspeed.init_distributed()
    logging.getLogger("deepspeed_ext").setLevel(logging.ERROR)
    for package in PACKAGES.values():  # so that code and libraries are loaded before anything is counted
        Trainer(package, Case(3, LORA._replace(blocks=1), offload=True, cpu_adam=True)).step()
    if part == "time":
        results = {name: step_time(CASES[name]) for name in chosen}
    elif part == "kernel":
        results = {"the kernel alone": kernel_alone()}
    elif part == "rivals":
        results = {"a whole offloaded step": offloaded_steps()}
    else:
        measure = {"peak": peak_bytes, "host": host_bytes}[part]
        cases = [Case(stage, offload=offload) for stage in (2, 3) for offload in (True, part == "host")]
        chosen = [name for name in chosen if CASES[name] in cases]
        results = {name: {who: measure(PACKAGES[who], CASES[name]) for who in PACKAGES} for name in chosen}
    for name, rows in results.items():
        report(f"Update: {name}", rows)
    save(results)


if __name__ == "__main__":
    main()
