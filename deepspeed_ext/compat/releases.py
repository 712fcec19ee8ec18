"""Every difference between the DeepSpeed releases that we accept.

The rest of the package is written for the newest one. This module gives an older one what it lacks, for as long as an
engine of ours lives. `names.SINCE` makes sure that a newer release has each name itself.
"""

import contextlib
import functools
import importlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from deepspeed import comm
from deepspeed.runtime.zero.partition_parameters import Init
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

from ..patching import Patches, replaced
from .names import is_before

dualpipev: Any = None if is_before("0.19.8") else importlib.import_module("deepspeed.runtime.pipe.dualpipev")

# Top-level config keys that not all releases have. Those that DeepSpeed has removed, it refuses by itself.
REMOVED_KEYS = """
    amp compression_training curriculum_learning eigenvalue elasticity graph_harvesting nebula progressive_layer_drop
    quantize_training sparse_attention sparse_gradients
""".split()
_ADDED_KEYS = {"disable_python_gc": "0.19.8", "deterministic_mode": "0.20"}
KEYS_TO_COME = {key: release for key, release in _ADDED_KEYS.items() if is_before(release)}


def is_optimized_parameter(param: Any) -> bool:
    """Whether DeepSpeed's optimizers take it. `empty_parameters_frozen` makes that hold before 0.19.8 too."""
    return bool(param.requires_grad and getattr(param, "ds_numel", param.numel()))


def features_with_own_path(engine: Any) -> dict[str, bool]:
    """Those that not all releases have, and whether each is on."""
    config, zero = engine._config, engine._config.zero_config
    return {
        "Reflow": getattr(zero, "reflow", None) is not None,
        "MiCS": getattr(zero, "mics_shard_size", 0) > 0,
        "Apex AMP": getattr(config, "amp_enabled", False),
        "Mixture-of-Quantization": vars(engine).get("quantizer") is not None,  # not the model's own
        "eigenvalue": getattr(config, "eigenvalue_enabled", False),
        "sparse_gradients": getattr(config, "sparse_gradients_enabled", False),
        "graph_harvesting": getattr(config, "graph_harvesting", False),
        "parameter_alignment": is_before("0.19.8") and getattr(zero, "parameter_alignment", False),
        "a 1-bit optimizer": ".fp16.onebit." in type(engine.basic_optimizer).__module__,
    }


def replicated_kv_reducers(engine: Any) -> list[Any]:
    return getattr(engine, "_replicated_kv_reducers", [])  # DeepSpeed has them from 0.20.3


def can_release_without_writing(swapper: Any) -> bool:
    """The pipelined swapper of the optimizer's state cannot in 0.19.6."""
    return hasattr(swapper, "release_swap_buffers")


@contextlib.contextmanager
def empty_parameters_frozen(model: torch.nn.Module) -> Iterator[None]:
    """Before 0.19.8, DeepSpeed fails on parameters with no elements. Later releases treat them as frozen."""
    with contextlib.ExitStack() as undo:
        for param in model.parameters() if is_before("0.19.8") else ():
            if param.requires_grad and not is_optimized_parameter(param):
                undo.callback(param.requires_grad_(False).requires_grad_, True)
        yield


def finish_destroying(engine: Any) -> None:
    """Before 0.20, DeepSpeed leaves its hooks on the model, and destroys the engine again when it is deleted."""
    engine._destroyed = True
    for hook in filter(None, map(vars(engine).get, ("module_forward_pre_hook", "module_forward_post_hook"))):
        hook.remove()


def fill_gaps(optimizer: Any, patches: Patches) -> None:
    """Gives DeepSpeed's wrapper of the optimizer what later releases have added to it."""
    await_every_gather(patches)
    if isinstance(optimizer, DeepSpeedZeroOptimizer) and is_before("0.19.7"):
        sizes = [[param.numel() for param in params[:-1]] for params in optimizer.round_robin_bit16_groups]
        patches.set(optimizer, "round_robin_bit16_offsets", [[0, *itertools.accumulate(each)] for each in sizes])
    if isinstance(optimizer, DeepSpeedZeroOptimizer_Stage3) and is_before("0.20"):
        patches.set(optimizer, "_grad_accumulation_dtype", lambda param: optimizer.gradient_accumulation_dtype)


def await_every_gather(patches: Patches) -> None:
    """Before 0.19.8, a gather of several parameters waits for the last only. gloo may finish them in another order."""
    if is_before("0.19.8"):
        patches.set(Init, "_allgather_params_coalesced", _gather_in_order)


def _gather_in_order(*args: Any, gather: Any = Init._allgather_params_coalesced, **kwargs: Any) -> Any:
    names = ("all_gather", "all_gather_into_tensor")
    with replaced(comm, **{name: functools.partial(_awaited, getattr(comm, name)) for name in names}):
        return gather(*args, **kwargs)


def _awaited(collective: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    (work := collective(*args, **kwargs)).wait()
    return work
