"""What the package relies on inside DeepSpeed's functions: the names that we replace.

A name that is gone would leave our replacement without effect.
"""

import inspect
from types import CodeType
from typing import Any

ENGINE = "runtime.engine:DeepSpeedEngine"
STAGE_2 = "runtime.zero.stage_1_and_2:DeepSpeedZeroOptimizer"

# By function, the names that it must use.
# tests/local/test_private_names.py fails on a replaced name that is missing here.
USES = {
    f"{ENGINE}._do_optimizer_sanity_check": "is_zero_supported_optimizer",
    f"{ENGINE}._broadcast_model": "broadcast",
    f"{ENGINE}._forward_prologue": "zero_optimization_partition_weights",
    f"{ENGINE}._forward_epilogue": "zero_optimization_partition_weights",
    f"{ENGINE}._backward_epilogue": "enable_backward_allreduce allreduce_gradients",
    f"{ENGINE}.step": """zero_optimization_partition_gradients enable_backward_allreduce _take_model_step
        _commit_decoupled_checkpoint""",
    f"{ENGINE}._configure_optimizer": "zero_force_ds_cpu_optimizer",
    f"{ENGINE}.save_checkpoint": "_optimizer_has_ckpt_event_epilogue _checkpoint_tag_validation barrier",
    f"{ENGINE}._save_zero_checkpoint": "checkpoint_engine save",
    f"{ENGINE}._zero3_consolidated_16bit_state_dict": "GatheredParameters",
    f"{ENGINE}.load_checkpoint": "_load_checkpoint _load_zero_checkpoint",
    f"{ENGINE}._load_checkpoint": "_get_all_ckpt_names checkpoint_engine optimizer",
    f"{ENGINE}._get_all_zero_checkpoints": "_get_all_zero_checkpoint_names",
    "runtime.fp16.fused_optimizer:FP16_Optimizer.initialize_optimizer_states": "step",
    "runtime.fp16.unfused_optimizer:FP16_UnfusedOptimizer.initialize_optimizer_states": "step",
    f"{STAGE_2}._load_legacy_checkpoint": "_link_all_hp_params",
    f"{STAGE_2}._link_all_hp_params": "bit16_groups",
    "runtime.zero.partition_parameters:Init._zero_init_param": "broadcast",
    "ops.adam.cpu_adam:DeepSpeedCPUAdam.__init__": "CPUAdamBuilder",
    "ops.adam.fused_adam:FusedAdam.__init__": "FusedAdamBuilder",
}


def broken_promise(function: Any, uses: str) -> str | None:
    """Completes "... whose function", or returns None if the function is as we need it."""
    used = names_in(function.__code__)
    return next((f"does not use {use}" for use in uses.split() if use not in used), None)


def undecorated(function: Any) -> Any:
    """Also sees through DeepSpeed's decorator for NVTX ranges, which does not say what it wraps."""
    inner = inspect.getclosurevars(function).nonlocals.get("func") if function.__name__ == "wrapped_fn" else None
    return inspect.unwrap(inner or function)


def names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)))
