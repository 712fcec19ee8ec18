"""Every difference between the DeepSpeed releases that we accept.

The rest of the package is written for the newest one. This module gives an older one what it lacks, for as long as an
engine of ours lives. `names.SINCE` makes sure that a newer release has each name itself.
"""

import contextlib
import functools
import importlib
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from deepspeed import comm
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from deepspeed.runtime.fp16.fused_optimizer import FP16_Optimizer
from deepspeed.runtime.fp16.unfused_optimizer import FP16_UnfusedOptimizer
from deepspeed.runtime.zero.partition_parameters import Init
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

from ..patching import Patches, replaced
from .names import is_before

dualpipev: Any = None if is_before("0.19.8") else importlib.import_module("deepspeed.runtime.pipe.dualpipev")

# BF16_Optimizer asserts that the norm is above zero before 0.19.8. A norm this small clips nothing.
SMALLEST_NORM = 1e-30 if is_before("0.19.8") else 0.0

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


def known_faults(engine: Any) -> list[str]:
    """Wrong numbers that this release would give this engine, in code that we leave to DeepSpeed."""
    clips, stage = bool(engine.gradient_clipping()), engine.zero_optimization_stage()
    with_experts = clips and engine.has_moe_layers and stage == 0
    is_16_bit = engine.fp16_enabled() or engine.bfloat16_enabled()
    faults = [
        (
            "0.19.8",
            with_experts and isinstance(engine.optimizer, FP16_Optimizer),
            "clips by the norm of experts' weights",
        ),
        ("0.20.2", with_experts and not is_16_bit, "clips by a norm that leaves out other ranks' experts"),
        ("0.19.8", clips and stage == 3 and engine.autotp_size() > 1, "may clip by a norm that misses some gradients"),
        (
            "0.20.2",
            stage == 3 and engine.zero_partial_offload() < 1,
            'keeps the first learning rate for what an offload "ratio" leaves on the device',
        ),
    ]
    return [
        f"this release of DeepSpeed {fault}. Upgrade to {mended} or newer."
        for mended, applies, fault in faults
        if applies and is_before(mended)
    ]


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
    for (cls, release), methods in _METHODS_SINCE.items():
        if isinstance(optimizer, cls) and is_before(release):
            for name, method in methods.items():
                patches.set(optimizer, name, functools.partial(method, optimizer))
    if isinstance(optimizer, DeepSpeedZeroOptimizer) and is_before("0.19.7"):
        sizes = [[param.numel() for param in params[:-1]] for params in optimizer.round_robin_bit16_groups]
        patches.set(optimizer, "round_robin_bit16_offsets", [[0, *itertools.accumulate(each)] for each in sizes])
    if isinstance(optimizer, DeepSpeedZeroOptimizer_Stage3) and is_before("0.20"):
        patches.set(optimizer, "_deferred_grad_scale", {})  # these never put off the scaling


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


def _skip_16_bit_step(optimizer: Any) -> bool:
    optimizer.overflow, optimizer._global_grad_norm = True, math.inf
    if optimizer.loss_scale_config.use_grad_scaling:
        optimizer._update_scale(True)
    return True


def _check_overflow(optimizer: Any, partition_gradients: bool = True) -> None:
    """These go on reporting the norm of the last update that was not skipped."""
    type(optimizer).check_overflow(optimizer, partition_gradients)
    if optimizer.overflow:
        optimizer._global_grad_norm = math.inf


def _check_overflow_in_any_precision(optimizer: Any) -> Any:
    """These look for NaN in fp16 only."""
    optimizer.check_overflow()
    return type(optimizer)._overflow_check_and_loss_scale_update(optimizer)


def _load_and_link_state(optimizer: Any, *args: Any, **kwargs: Any) -> None:
    """After a load, these have lost the links that `safe_get_full_optimizer_state` follows."""
    type(optimizer).load_state_dict(optimizer, *args, **kwargs)
    with optimizer._stock_view():
        _link_state(optimizer)


def _link_state(optimizer: Any) -> None:
    optimizer._hp_optimizer_states_linked = False
    if any(optimizer.optimizer.state.values()):
        optimizer._lazy_init_hp_params_optimizer_state()


def _scale_of_gradients(optimizer: Any, total_norm: torch.Tensor) -> Any:
    """What the step divides by. It is read off a gradient of 1, so that it is DeepSpeed's own."""
    one = torch.ones((), device=total_norm.device, requires_grad=True)
    one.grad = torch.ones_like(one)
    with replaced(optimizer, fp32_partitioned_groups_flat=[one]):
        DeepSpeedZeroOptimizer_Stage3.unscale_and_clip_grads(optimizer, 0, total_norm)
    return 1 / one.grad


class _GradientPartition(list[torch.Tensor]):
    """A flat buffer for one group's gradients, as a list of each parameter's part and then the padding."""

    def __init__(self, optimizer: Any, group: int) -> None:
        size, params = int(optimizer.partition_size[group]), optimizer.params_in_partition[group]
        ends = itertools.accumulate(param.numel() for param in params)
        self._cuts = [min(end - int(optimizer.first_offset[group]), size) for end in ends]
        device = optimizer.bit16_groups_flat[group].device
        self.flat_partition = torch.zeros(size, dtype=optimizer.gradient_accumulation_dtype, device=device)
        self.cut()

    def cut(self) -> None:
        self[:] = self.flat_partition.tensor_split(self._cuts)


def _moving_partitions(name: str) -> Callable[..., None]:
    """These move each item of the list by itself, which would part it from the flat buffer."""

    def move(optimizer: Any, *args: Any, **kwargs: Any) -> None:
        with contextlib.ExitStack() as afterwards:
            for partition in filter(None, optimizer.averaged_gradients.values()):
                partition[:] = [partition.flat_partition]
                afterwards.callback(partition.cut)
            getattr(type(optimizer), name)(optimizer, *args, **kwargs)

    return move


_METHODS_SINCE: dict[tuple[Any, str], dict[str, Callable[..., Any]]] = {
    ((FP16_Optimizer, FP16_UnfusedOptimizer), "0.19.8"): {"_skip_invalid_grad_norm": _skip_16_bit_step},
    (DeepSpeedZeroOptimizer, "0.19.8"): {
        "check_overflow": _check_overflow,
        "_build_compact_grad_partition_buffer": _GradientPartition,
        "offload_states": _moving_partitions("offload_states"),
        "reload_states": _moving_partitions("reload_states"),
    },
    ((DeepSpeedZeroOptimizer, BF16_Optimizer), "0.20"): {
        "load_state_dict": _load_and_link_state,
        "_relink_hp_params_optimizer_state": _link_state,
    },
    (DeepSpeedZeroOptimizer_Stage3, "0.19.8"): {
        "check_overflow": _check_overflow,
        "_overflow_check_and_loss_scale_update": _check_overflow_in_any_precision,
    },
    (DeepSpeedZeroOptimizer_Stage3, "0.20"): {
        "_combined_grad_scale": _scale_of_gradients,
        "_move_state_to_backup_optimizer": lambda optimizer: None,
        "_grad_accumulation_dtype": lambda optimizer, param: optimizer.gradient_accumulation_dtype,
    },
}
