"""Reads the user's config, and adapts it to a short run of the small model that leaves their files alone."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from .. import DeepSpeedExtError

Config = dict[str, Any]

DEFAULTS: list[Config] = [
    {
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": "auto",
        "bf16": {"enabled": bf16},
        "fp16": {"enabled": bf16},  # where the device has no bf16
        "zero_optimization": {"stage": stage, "reduce_bucket_size": "auto"},
    }
    for stage in range(4)
    for bf16 in (False, "auto")
]
LOSS_SCALE = 1024
SMALLEST_SWAP = 1 << 15  # bytes of a partition. DeepSpeed swaps none below 1 MiB or the size of a block.
_MOST_MICRO_STEPS = 4
# What bears on gradients and updates. Any other block is about the user's own model, data, logs or checkpoints.
_KEPT = """
    zero_optimization fp16 bf16 bfloat16 torch_autocast data_types communication_data_type gradient_clipping
    gradient_accumulation_steps prescale_gradients gradient_predivide_factor gradient_allreduce_op disable_allgather
    optimizer zero_allow_untested_optimizer zero_force_ds_cpu_optimizer aio deepspeed_ext
""".split()
_BATCH_SIZES = ("train_batch_size", "train_micro_batch_size_per_gpu")
_BLOCKS = "zero_optimization fp16 bf16 bfloat16 torch_autocast data_types optimizer deepspeed_ext".split()
_OFFLOADS = ("offload_optimizer", "offload_param")


@dataclass(frozen=True)
class Machine:
    """What an "auto" is filled in from."""

    ranks: int
    rows: int
    width: int
    has_bf16: bool
    has_fp16: bool


def read(path: str) -> Config:
    from ..config.reader import load_config  # which imports DeepSpeed

    config, _ = load_config(path)
    if not any(key in config for key in (*_KEPT, *_BATCH_SIZES)):
        raise DeepSpeedExtError(f'{path} is not a DeepSpeed config: it has no key such as "zero_optimization".')
    return config


def adapt(original: Config, machine: Machine) -> tuple[Config, list[str]]:
    """The config to run, and the keys of `original` that it leaves out."""
    config = {key: _without_autos(original[key]) for key in _KEPT if original.get(key) not in (None, "auto")}
    for key in _BLOCKS:
        _require(config, key, dict, "an object")
    _require(config, "gradient_clipping", int | float, "a number")
    _require(config, "gradient_accumulation_steps", int | float, "a number")
    left_out = [key for key in original if key not in (*_KEPT, *_BATCH_SIZES)]

    config["train_micro_batch_size_per_gpu"] = machine.rows
    config["gradient_accumulation_steps"] = min(micro_steps(original, machine.ranks), _MOST_MICRO_STEPS)
    config.setdefault("gradient_clipping", 1.0)  # the default of DeepSpeed and of Trainer
    if zero := original.get("zero_optimization"):
        filled = {
            "stage": 2,
            "reduce_bucket_size": machine.width**2,
            "stage3_prefetch_bucket_size": int(0.9 * machine.width**2),
            "stage3_param_persistence_threshold": 10 * machine.width,
        }
        if isinstance(zero, dict):
            config["zero_optimization"] |= {key: value for key, value in filled.items() if zero.get(key) == "auto"}
            if config["zero_optimization"].pop("leaf_module", None):
                left_out.append("zero_optimization.leaf_module")
    _set_precision(config, original, machine)
    _set_optimizer(config)
    _set_swapping(config, machine)
    if isinstance(monitor := config.get("deepspeed_ext", {}).get("monitor"), dict):
        monitor.update(every=1, path=None, select=None)
    config.get("torch_autocast", {}).pop("lower_precision_safe_modules", None)
    return config, left_out


def _without_autos(value: Any) -> Any:
    """A copy, in which DeepSpeed's default stands in for each "auto"."""
    if not isinstance(value, dict):
        return value
    return {key: _without_autos(item) for key, item in value.items() if item != "auto"}


def _require(block: Config, key: str, kind: Any, described: str) -> None:
    if key in block and not isinstance(block[key], kind):
        raise DeepSpeedExtError(f'Config key "{key}" must be {described}, not {block[key]!r}.')


def micro_steps(original: Config, ranks: int) -> int:
    if (steps := original.get("gradient_accumulation_steps")) is not None:
        return 2 if steps == "auto" else int(steps)
    total, rows = (original.get(key) for key in _BATCH_SIZES)
    if isinstance(total, int) and isinstance(rows, int):
        return max(total // max(rows * ranks, 1), 1)
    return 1


def is_enabled(config: Config, *blocks: str) -> bool:
    return any(config.get(block, {}).get("enabled") for block in blocks)


def _set_precision(config: Config, original: Config, machine: Machine) -> None:
    for block, is_supported in (("bf16", machine.has_bf16), ("bfloat16", machine.has_bf16), ("fp16", machine.has_fp16)):
        if block in config and original[block].get("enabled") == "auto":
            config[block]["enabled"] = is_supported and not is_enabled(
                config, "bf16", "bfloat16", "fp16", "torch_autocast"
            )
    if is_enabled(config, "fp16"):  # a scale that is still falling would skip all of the few updates
        fp16 = config["fp16"]
        fp16.update(initial_scale_power=LOSS_SCALE.bit_length() - 1, min_loss_scale=1)
        fp16["loss_scale"] = LOSS_SCALE if fp16.get("loss_scale") else 0


def _set_optimizer(config: Config) -> None:
    """The updates must show in 16 bits. Adam's eps is near the gradients' size, or their scale would not show."""
    if not config.get("optimizer", {}).get("type"):
        offload = config.get("zero_optimization", {}).get("offload_optimizer")
        is_offloaded = isinstance(offload, dict) and offload.get("device", "none") != "none"
        wants_cpu_adam = is_offloaded and config.get("zero_force_ds_cpu_optimizer", True)
        config["optimizer"] = {"type": "AdamW", "params": {"torch_adam": not wants_cpu_adam}}
    _require(config["optimizer"], "type", str, "a name")
    _require(config["optimizer"], "params", dict, "an object")
    kind, params = config["optimizer"]["type"].lower(), config["optimizer"].setdefault("params", {})
    clipped_to = min(config["gradient_clipping"] or 1, 1)
    params["lr"] = 0.15 / clipped_to if kind == "sgd" else 2e-3
    if kind in ("adam", "adamw"):
        params["eps"] = 1e-3 * clipped_to


def _set_swapping(config: Config, machine: Machine) -> None:
    """Or the small model's weights would all stay in memory. DeepSpeed fails on a persistent one that does not."""
    offload = config.get("zero_optimization", {}).get("offload_param")
    if isinstance(offload, dict) and offload.get("device") == "nvme":
        _require(config, "aio", dict, "an object")
        offload["max_in_cpu"] = 0
        for key in ("stage3_param_persistence_threshold", "param_persistence_threshold"):
            config["zero_optimization"].pop(key, None)
        config["zero_optimization"]["stage3_param_persistence_threshold"] = 10 * machine.width
        config.setdefault("aio", {})["block_size"] = SMALLEST_SWAP


@contextlib.contextmanager
def own_swap_folders(config: Config) -> Iterator[Config]:
    """A copy of `config` that swaps to new folders inside the NVMe paths, where a job's files may lie."""
    config = json.loads(json.dumps(config))
    with contextlib.ExitStack() as folders:
        for offload in map(config.get("zero_optimization", {}).get, _OFFLOADS):
            if isinstance(offload, dict) and offload.get("device") == "nvme":
                if not os.path.isdir(path := offload.get("nvme_path") or ""):
                    raise DeepSpeedExtError(f'"nvme_path" must be a folder that exists, not {path!r}.')
                offload["nvme_path"] = folders.enter_context(tempfile.TemporaryDirectory(dir=path, prefix="verify-"))
        yield config
