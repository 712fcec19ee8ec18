"""Reads a DeepSpeed config as people save it."""

import codecs
import os
import re
from collections.abc import Mapping
from typing import Any

import hjson
from deepspeed.runtime.config_utils import dict_raise_error_on_duplicate_keys
from deepspeed.runtime.tensor_parallel.init_utils import load_ds_config

from ..errors import ConfigError
from ..log import listing, suggestion, warn
from ..settings import BLOCK, KEYS

# Top-level keys whose value DeepSpeed uses as it comes, with no default to fall back on.
_NUMBERS = """
    train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps steps_per_print gradient_clipping
    gradient_predivide_factor vocabulary_size sequence_parallel_size data_parallel_size
""".split()
_SWITCHES = """
    managed_gradient_accumulation prescale_gradients wall_clock_breakdown memory_breakdown dump_state disable_allgather
    disable_python_gc zero_allow_untested_optimizer zero_force_ds_cpu_optimizer dataloader_drop_last
    use_data_before_expert_parallelism deterministic_mode
""".split()
_OTHERS = """
    optimizer scheduler fp16 bf16 bfloat16 torch_autocast data_types zero_optimization communication_data_type
    seq_parallel_communication_data_type gradient_allreduce_op activation_checkpointing pipeline hybrid_engine
    tensor_parallel expert_parallel compile checkpoint aio data_efficiency flops_profiler autotuning timers log_level
    comms_logger tensorboard wandb csv_monitor comet datastates quantization weight_quantization
""".split()
KNOWN_KEYS = [*_NUMBERS, *_SWITCHES, *_OTHERS, BLOCK]

_TEXT_KEY = re.compile(r"(^|_)(path|dir|file|folder|names?|key|project|team|group|workspace|select|modules|suffixes)$")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_AUTO_IS_A_VALUE = re.compile(
    rf"^(pipeline|zero_optimization\.zenflow|expert_parallel|{BLOCK})\.|keep_in_fp32_modules$"
)


def read_config(source: Any, uses_own_optimizer: bool, uses_own_scheduler: bool) -> dict[str, Any]:
    """A dict that needs no mending is returned itself, because DeepSpeed's callers keep and change theirs."""
    config = source if isinstance(source, Mapping) else _load(source)
    if not isinstance(config, Mapping):
        raise ConfigError(f"The config in {source} must be an object, not a {type(config).__name__}.")
    if not config and config is not source:
        raise ConfigError(f"The config file {source} is empty.")
    autos: list[str] = []
    mended = _mend(config, "", autos)
    _check_keys(mended)
    _check_autos(autos, uses_own_optimizer, uses_own_scheduler)
    _check_types(mended)
    if mended.get("gradient_clipping", 0) is None and (uses_own_optimizer or "optimizer" in mended):
        raise ConfigError('Config key "gradient_clipping" is null, which fails at the first step. 0 turns it off.')
    return config if isinstance(config, dict) and repr(mended) == repr(dict(config)) else mended


def _load(source: Any) -> Any:
    if not isinstance(source, str | os.PathLike):
        raise ConfigError(f"The config must be a dict or a path, not a {type(source).__name__}.")
    if not os.path.exists(source):
        try:
            return load_ds_config(os.fspath(source))  # it may be base64
        except ValueError:
            raise ConfigError(f"The config file {source} does not exist.") from None
    try:
        with open(source, "rb") as file:
            return hjson.loads(_decode(file.read()), object_pairs_hook=dict_raise_error_on_duplicate_keys)
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot read the config file {source}: {error}") from error


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        text = data.decode("utf-32")
    elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16")
    elif b"\0" in data[:2]:
        text = data.decode("utf-16-le" if data[0] else "utf-16-be")
    else:
        try:
            text = data.decode("utf-8-sig")
        except UnicodeDecodeError:
            text = data.decode("cp1252")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _mend(value: Any, path: str, autos: list[str]) -> Any:
    """Unquote numbers and switches, and note where "auto" is left."""
    if isinstance(value, Mapping):
        return {key: _mend(item, f"{path}.{key}" if path else str(key), autos) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_mend(item, path, autos) for item in value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)  # DeepSpeed prints the config as JSON
    if not isinstance(value, str):
        return value
    if value == "auto" and path not in autos and not _AUTO_IS_A_VALUE.search(path):
        autos.append(path)
    text = value.strip()
    if _TEXT_KEY.search(path.rpartition(".")[2]):
        return value
    if _NUMBER.fullmatch(text):
        return hjson.loads(f"[{int(text) if text.lstrip('+-').isdigit() else float(text)!r}]")[0]
    return {"true": True, "false": False}.get(text.lower(), value)


def _check_keys(config: dict[str, Any]) -> None:
    for key in config:
        if key in KEYS:
            warn(f'the config key "{key}" has no effect at the top level. Put it inside "{BLOCK}": {{...}}.')
        elif key not in KNOWN_KEYS:
            near = suggestion(str(key).lower(), KNOWN_KEYS, most=1, cutoff=0)
            warn(f'the config key "{key}" is unknown, and DeepSpeed ignores it.{near}')


def _check_autos(autos: list[str], uses_own_optimizer: bool, uses_own_scheduler: bool) -> None:
    autos = [path for path in autos if path.partition(".")[0] in KNOWN_KEYS]
    needed = (*_NUMBERS, *["optimizer."] * (not uses_own_optimizer), *["scheduler."] * (not uses_own_scheduler))
    explanation = 'is "auto", which only accelerate and Trainer fill in'
    if fatal := [f'"{path}"' for path in autos if path.startswith(needed)]:
        raise ConfigError(f"Config key {listing(fatal)} {explanation}. Give it a value.")
    for path in autos:
        warn(f'the config key "{path}" {explanation}, so DeepSpeed does not get a value for it. Give it one.')


def _check_types(config: dict[str, Any]) -> None:
    values = {key: config.get(key) for key in _NUMBERS}
    for block in ("optimizer", "scheduler"):
        params = config[block].get("params") if isinstance(config.get(block), dict) else None
        numeric = ("lr", "eps", "weight_decay", "warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps")
        values |= {f"{block}.params.{key}": params.get(key) for key in numeric if isinstance(params, dict)}
    for key, value in values.items():
        if isinstance(value, str | list | dict) and value != "auto":
            raise ConfigError(f'Config key "{key}" must be a number, not {value!r}.')
