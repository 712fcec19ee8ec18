"""Refuses a DeepSpeed whose insides are not the ones that this package was written against."""

import importlib
import types
from typing import Any

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from ..errors import UnsupportedError

SUPPORTED = ">=0.20.2,<0.21"

# What we override, call or replace. Class attributes here; what only instances have is in `check_attributes` calls.
_RELIED_ON = {
    "": "initialize DeepSpeedEngine DeepSpeedHybridEngine PipelineEngine DualPipeVEngine",
    "runtime.engine": "_ENGINE_BACKWARD_GRAPH_TRACKER",
    "runtime.engine:DeepSpeedEngine": """
        _backward_prologue _backward_epilogue _backward_prologue_per_tensor _forward_prologue _forward_epilogue
        _take_model_step _broadcast_model _configure_optimizer _configure_zero_optimizer _configure_bf16_optimizer
        _configure_fp16_optimizer allreduce_gradients clip_fp32_gradients coalesce_grad_reduction
        managed_gradient_accumulation""",
    "runtime.pipe.engine:PipelineEngine": "_INSTRUCTION_MAP _exec_reduce_tied_grads _bf16_reduce_grads",
    "runtime.base_optimizer:ZeROOptimizer": "unregister_grad_acc_post_hooks get_param_comm_dtype",
    "runtime.bf16_optimizer:BF16_Optimizer": "update_hp_grads clear_lp_grads",
    "runtime.fp16.fused_optimizer:FP16_Optimizer": "_update_scale _skip_invalid_grad_norm",
    "runtime.fp16.unfused_optimizer:FP16_UnfusedOptimizer": "_update_scale _skip_invalid_grad_norm",
    "runtime.zero.stage_1_and_2": "all_gather_dp_groups",
    "runtime.zero.stage_1_and_2:DeepSpeedZeroOptimizer": """
        _build_compact_grad_partition_buffer _get_preflattened_grad_partition _update_scale _update_model_bit16_weights
        has_overflow scaled_global_norm unscale_and_clip_grads""",
    "runtime.zero.stage3:DeepSpeedZeroOptimizer_Stage3": """
        _get_norm_groups _post_step _partition_all_parameters _prepare_fp32_grad_for_sub_group _combined_grad_scale
        _grad_accumulation_dtype _get_fp32_grad_state_partition _unflatten_partitioned_parameters _update_scale
        has_overflow unscale_and_clip_grads""",
    "runtime.zero.parameter_offload": "ZeROOrderedDict",
    "runtime.zero.parameter_offload:DeepSpeedZeRoOffload": """
        _register_deepspeed_module _remove_module_hooks partition_all_parameters release_backward_leftovers""",
    "runtime.zero.partition_parameters": "free_param DS_Z3_GATHERED_PARAM_CONTEXT_DEPTH_ATTR",
    "runtime.zero.linear": "zero3_linear_wrap",
    "runtime.torch_autocast": "has_comm_dtype",
    "runtime.utils": "is_optimized_parameter maybe_loss_for_backward",
    "runtime.tensor_parallel.init_utils": "load_ds_config",
}


def check_deepspeed() -> None:
    import deepspeed

    if Version(deepspeed.__version__).base_version not in SpecifierSet(SUPPORTED):
        raise _refusal("")
    for place, names in _RELIED_ON.items():
        path, _, class_name = place.partition(":")
        try:
            module = importlib.import_module(f"deepspeed.{path}".rstrip("."))
        except ImportError as error:
            raise _refusal(f", which has no module {path}") from error
        check_attributes(module, class_name)
        check_attributes(getattr(module, class_name) if class_name else module, names)


def check_attributes(owner: Any, names: str) -> None:
    for name in names.split():
        if not hasattr(owner, name):
            raise _refusal(f", whose {getattr(owner, '__name__', type(owner).__name__)} has no {name}")


def with_globals(function: Any, **replacements: Any) -> Any:
    """DeepSpeed's own function, seeing some of its module's names replaced. No code is copied and nothing patched."""
    for name in replacements:
        if name not in function.__code__.co_names:
            raise _refusal(f", whose {function.__qualname__} does not use {name}")
    scope = {**function.__globals__, **replacements}
    return types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__, function.__closure__)


def _refusal(detail: str) -> UnsupportedError:
    import deepspeed

    return UnsupportedError(
        f"deepspeed_ext supports deepspeed{SUPPORTED}, but found {deepspeed.__version__}{detail}. "
        f'Install a supported release: pip install "deepspeed{SUPPORTED}".'
    )
