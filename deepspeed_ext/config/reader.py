"""Reads a DeepSpeed config as people save it."""

import io
import json
import math
import os
import re
from collections.abc import Mapping
from typing import Any

import hjson
from deepspeed.runtime.config_utils import dict_raise_error_on_duplicate_keys
from deepspeed.runtime.tensor_parallel.init_utils import load_ds_config

from ..compat.releases import KEYS_TO_COME, REMOVED_KEYS
from ..errors import ConfigError
from ..log import announce, listing, suggestion, warn
from .settings import BLOCK, Settings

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
_OBJECTS = """
    optimizer scheduler fp16 bf16 bfloat16 torch_autocast data_types zero_optimization activation_checkpointing pipeline
    hybrid_engine tensor_parallel expert_parallel compile checkpoint aio data_efficiency flops_profiler autotuning
    timers comms_logger tensorboard wandb csv_monitor comet datastates quantization weight_quantization
""".split()
_OTHERS = "communication_data_type seq_parallel_communication_data_type gradient_allreduce_op log_level".split()
KNOWN_KEYS = [*_NUMBERS, *_SWITCHES, *_OBJECTS, *_OTHERS, *REMOVED_KEYS, BLOCK]
# TRL puts these at the top level for its reference models. They have no effect, but the user could not mend that.
_ADDED_BY_TRL = [
    f"zero_optimization.{key}"
    for key in ("reduce_bucket_size", "stage3_param_persistence_threshold", "stage3_prefetch_bucket_size")
]
MOST_BYTES = 1 << 20

_TEXT_KEY = re.compile(r"(^|_)(path|dir|file|folder|names?|key|project|team|group|workspace|select|modules|suffixes)$")
_NUMBER = re.compile(r"[+-]?(\d{1,99}(\.\d*)?|\.\d+)([eE][+-]?\d+)?")
_AUTO_IS_A_VALUE = re.compile(
    rf"^(pipeline|zero_optimization\.zenflow|expert_parallel|{BLOCK})\.|keep_in_fp32_modules$"
)


def read_config(source: Any, uses_own_optimizer: bool, uses_own_scheduler: bool) -> dict[str, Any]:
    """Reads and checks a dict or a file for `initialize`."""
    config, autos = load_config(source)
    _check_keys(config)
    trains = uses_own_optimizer or "optimizer" in config
    _check_autos(autos, uses_own_optimizer, uses_own_scheduler, trains)
    _check_types(config)
    if config.get("gradient_clipping", 0) is None and trains:
        raise ConfigError('Config key "gradient_clipping" is null, which fails at the first step. 0 turns it off.')
    return config


def load_config(source: Any) -> tuple[dict[str, Any], list[str]]:
    """Returns the config with numbers and switches unquoted, and the keys that are "auto".

    A dict that needs no mending is returned itself, because DeepSpeed's callers keep and change theirs.
    """
    autos: list[str] = []
    try:
        config = source if isinstance(source, Mapping) else _load(source)
        mended = _mend(config, "", autos)
    except RecursionError:
        where = "" if isinstance(source, Mapping) else f" in {source}"
        raise ConfigError(f"The config{where} is nested too deeply, or holds itself.") from None
    if not isinstance(config, Mapping):
        raise ConfigError(f"The config in {source} must be an object, not a {type(config).__name__}.")
    if not config and config is not source:
        raise ConfigError(f"The config file {source} is empty.")
    return config if isinstance(config, dict) and repr(mended) == repr(dict(config)) else mended, autos


def _load(source: Any) -> Any:
    if not isinstance(source, str | os.PathLike):
        raise ConfigError(f"The config must be a dict or a path, not a {type(source).__name__}.")
    if not os.path.exists(source):
        try:
            return load_ds_config(os.fspath(source))  # it may be base64
        except (ValueError, IndexError, OverflowError, RecursionError):
            raise ConfigError(f"The config file {source} does not exist.") from None
    try:
        with open(source, "rb") as file:
            return _parse(file.read(MOST_BYTES + 1))
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot read the config file {source}: {error}") from error


def _parse(data: bytes) -> Any:
    if len(data) > MOST_BYTES:
        line = data.count(b"\n", 0, MOST_BYTES) + 1
        raise ValueError(f"it passes the limit of {MOST_BYTES >> 20} MiB in line {line}.")
    text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), errors="surrogateescape").read()

    def finite(number: str) -> float:
        if math.isinf(float(number)):
            raise hjson.HjsonDecodeError("This number is too large", text, text.find(number))
        return float(number)

    try:
        return hjson.loads(text, object_pairs_hook=_object, parse_float=finite)
    except IndexError:  # hjson has run off the end
        raise hjson.HjsonDecodeError("A comment or a string is not closed", text, len(text)) from None


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A stray byte does no harm in a comment. In a value we could only guess its letter."""
    for key, value in pairs:
        texts = [key, *(value if isinstance(value, list) else [value])]
        if any(isinstance(text, str) and re.search("[\ud800-\udfff]", text) for text in texts):
            raise ValueError(f"the key {key!r} has a letter that is not Unicode, in {value!r:.60}. Save it as UTF-8.")
    return dict_raise_error_on_duplicate_keys(pairs)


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
    if _NUMBER.fullmatch(text) and math.isfinite(float(text)):
        return hjson.loads(f"[{int(text) if text.lstrip('+-').isdigit() else float(text)!r}]")[0]
    return {"true": True, "false": False}.get(text.lower(), value)


def _check_keys(config: dict[str, Any]) -> None:
    for key in config:
        if key in Settings.model_fields:
            warn(f'the config key "{key}" has no effect at the top level. Put it inside "{BLOCK}": {{...}}.')
        elif key in KEYS_TO_COME:
            warn(f'the config key "{key}" needs DeepSpeed {KEYS_TO_COME[key]} or newer. This one ignores it.')
        elif key not in KNOWN_KEYS and key not in _ADDED_BY_TRL:
            near = suggestion(str(key)[:100].lower(), set(KNOWN_KEYS) - set(REMOVED_KEYS), most=1, cutoff=0)
            warn(f'the config key "{key}" is unknown, and DeepSpeed ignores it.{near}')


def _check_autos(autos: list[str], uses_own_optimizer: bool, uses_own_scheduler: bool, trains: bool) -> None:
    autos = [path for path in autos if path.partition(".")[0] in KNOWN_KEYS]
    needed = (*_NUMBERS, *["optimizer."] * (not uses_own_optimizer), *["scheduler."] * (not uses_own_scheduler))
    explanation = 'is "auto", which only accelerate and Trainer fill in'
    if fatal := [f'"{path}"' for path in autos if path.startswith(needed)]:
        raise ConfigError(f"Config key {listing(fatal)} {explanation}. Give it a value.")
    if autos and trains:  # TRL builds its reference model's engine before Trainer has filled in the sizes
        keys = listing([f'"{path}"' for path in autos])
        announce(f"config key {keys} {explanation}, so DeepSpeed gets no value for it.")


def _check_types(config: dict[str, Any]) -> None:
    values = {key: config.get(key) for key in _NUMBERS}
    for block in ("optimizer", "scheduler"):
        params = config[block].get("params") if isinstance(config.get(block), dict) else None
        numeric = ("lr", "eps", "weight_decay", "warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps")
        values |= {f"{block}.params.{key}": params.get(key) for key in numeric if isinstance(params, dict)}
    for key, value in values.items():
        if isinstance(value, str | list | dict) and value != "auto":
            raise ConfigError(f'Config key "{key}" must be a number, not {value!r:.60}.')
    for key in _OBJECTS:
        if isinstance(value := config.get(key), str | list) and value and value != "auto":
            raise ConfigError(f'Config key "{key}" must be an object, not {value!r:.60}.')
    for key in _SWITCHES:
        if isinstance(value := config.get(key), str) and value not in ("", "auto"):
            raise ConfigError(f'Config key "{key}" must be true or false, not {value!r:.60}.')
