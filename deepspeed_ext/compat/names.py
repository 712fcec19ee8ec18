"""Refuses a DeepSpeed whose insides are not the ones that this package was written against."""

import functools
import importlib
import inspect
from typing import Any

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from .. import _torch
from ..errors import UnsupportedError
from ..log import announce
from . import functions

SUPPORTED = ">=0.19.6,<0.21"
TESTED = ("0.19.6", "0.19.9", "0.20.3", "0.20.4")  # the Makefile installs them

# What we override, call, read or replace. tests/local/test_private_names.py fails on a name that is missing here.
OF_MODULES_AND_CLASSES = {
    "": "initialize DeepSpeedEngine DeepSpeedHybridEngine PipelineEngine",
    "runtime.engine": "_ENGINE_BACKWARD_GRAPH_TRACKER",
    "runtime.engine:DeepSpeedEngine": """
        _backward_prologue _backward_epilogue _backward_prologue_per_tensor _forward_prologue _forward_epilogue
        _take_model_step _broadcast_model _configure_optimizer _configure_zero_optimizer _configure_bf16_optimizer
        _configure_fp16_optimizer allreduce_gradients clip_fp32_gradients coalesce_grad_reduction
        _create_module_forward_pre_hook _create_module_forward_post_hook _report_progress
        managed_gradient_accumulation zero_optimization_partition_gradients zero_optimization_partition_weights
        _commit_decoupled_checkpoint _checkpoint_tag_validation _optimizer_has_ckpt_event_epilogue
        _load_checkpoint _get_zero_param_shapes zero_nvme_offload_optimizer use_node_local_storage
        _do_optimizer_sanity_check zero_allow_untested_optimizer _get_ckpt_name _get_all_ckpt_names
        _load_zero_checkpoint _get_all_zero_checkpoint_names _get_buffer_names _check_for_duplicates
        _zero3_consolidated_16bit_state_dict""",
    "runtime.pipe.engine:PipelineEngine": "_INSTRUCTION_MAP _exec_reduce_tied_grads",
    "runtime.base_optimizer:ZeROOptimizer": """
        unregister_grad_acc_post_hooks get_param_comm_dtype _backward_active_depth""",
    "runtime.bf16_optimizer:BF16_Optimizer": "update_hp_grads clear_lp_grads _link_all_hp_params",
    "runtime.fp16.fused_optimizer:FP16_Optimizer": "_update_scale",
    "runtime.fp16.unfused_optimizer:FP16_UnfusedOptimizer": "_update_scale",
    "runtime.zero.stage_1_and_2:DeepSpeedZeroOptimizer": """
        _update_scale has_overflow _link_all_hp_params _create_param_mapping _get_offload_gradient_dict
        _lazy_init_hp_params_optimizer_state""",
    "runtime.zero.stage3:DeepSpeedZeroOptimizer_Stage3": """
        _swappable_optimizer_subgroup _update_scale has_overflow get_fp32_grad_for_param set_fp32_grad_for_param
        get_local_fp32_grad_for_param set_local_grad_for_param update_fp32_grad_for_param_vectorized
        get_full_hp_param set_full_hp_param get_local_fp32_param set_local_hp_param
        create_reduce_and_remove_grad_hooks initialize_optimizer_states""",
    "runtime.zero.parameter_offload": "ZeROOrderedDict FWD_MODULE_STACK",
    "runtime.zero.parameter_offload:DeepSpeedZeRoOffload": """
        _register_deepspeed_module _remove_module_hooks partition_all_parameters release_backward_leftovers""",
    "runtime.zero.partition_parameters": "free_param DS_Z3_GATHERED_PARAM_CONTEXT_DEPTH_ATTR",
    "runtime.zero.partition_parameters:Init": "_allgather_params_coalesced",
    "runtime.zero.linear": "zero3_linear_wrap",
    "runtime.torch_autocast": "has_comm_dtype",
    "runtime.utils": "maybe_loss_for_backward",
    "runtime.tensor_parallel.init_utils": "load_ds_config",
}
# What only instances have, by the name of their class. In older releases, some get it from releases.py.
OF_INSTANCES = {
    "DeepSpeedEngine": """
        _config _global_grad_norm _is_gradient_accumulation_boundary _manual_backward_expected _running_engine_backward
        _running_engine_backward_count _running_engine_step _step_applied _support_torch_style_backward
        _unmanaged_backward_count enable_backward_allreduce losses param_names torch_autocast_z0_gradscaler""",
    "FP16_Optimizer": "_global_grad_norm loss_scale_config fp16_groups fp32_groups_flat",
    "FP16_UnfusedOptimizer": "_global_grad_norm loss_scale_config fp16_groups fp32_groups",
    "BF16_Optimizer": "_grad_acc_hooks bf16_groups bf16_groups_flat fp32_groups_gradients",
    "DeepSpeedZeroOptimizer": """
        _grad_acc_hooks ipg_buckets round_robin_bit16_groups round_robin_bit16_offsets partition_size cpu_offload
        offload_gradient_dict use_grad_accum_attribute averaged_gradients _param_slice_mappings elastic_checkpoint
        torch_autocast_gradscaler custom_loss_scaler external_loss_scale offloaded_states""",
    "DeepSpeedZeroOptimizer_Stage3": """
        _grad_acc_hooks _leaf_module_hooks ipg_buckets _DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition
        grad_position persistent_parameters averaged_gradients _grad_accumulation_dtype offloaded_states
        next_swappable_fp32_partitioned_groups torch_autocast_gradscaler custom_loss_scaler external_loss_scale""",
    "DeepSpeedZeRoOffload": """
        _prefetch_bucket_sz _max_reuse_distance_in_numel _max_available_parameters_in_numel forward_hooks
        backward_hooks""",
}
# What only some objects or releases have. Each must still stand in the source of the module that sets it.
IN_SOURCE = {
    "runtime.zero.partition_parameters": """
        _external_params ds_id ds_numel ds_persist ds_process_group ds_secondary_tensor ds_shape ds_status ds_tensor
        ds_zero_param_process_group ds_""",
    "runtime.swap_tensor.optimizer_utils": "swap_params_info release_memory",
    "runtime.swap_tensor.partitioned_param_swapper": "available_swap_in_buffers remove_partition_and_release_buffers",
    "runtime.engine": "ds_config",
    "runtime.zero.parameter_offload": "ds_param_alias",
    "runtime.zero.stage3": "ds_grad_is_ready",
    "runtime.utils": "_backward_hook_managers preprocess_once_fn preprocess_per_tensor_fn",
    "runtime.bf16_optimizer": "_hp_grad _global_grad_norm",
    "runtime.pipe.module": "ds_pipe_replicated",
    "utils.tensor_fragment": "_hp_mapping get_full_hp_param set_full_hp_param get_full_hp_grad set_full_hp_grad",
}
SINCE = {
    "0.19.8": {"": "DualPipeVEngine", "runtime.zero.stage3": "is_optimized_parameter"},
    "0.20": {"runtime.engine": "_destroyed"},
    "0.20.3": {"runtime.engine": "_replicated_kv_reducers"},
}


def is_before(release: str) -> bool:
    return _installed() < Version(release)


def check_deepspeed() -> None:
    if _installed() not in SpecifierSet(SUPPORTED):
        raise _refusal("")
    _torch.check()
    for place, names in OF_MODULES_AND_CLASSES.items():
        path, _, class_name = place.partition(":")
        _check_attributes(module := _module(path), class_name)
        _check_attributes(getattr(module, class_name) if class_name else module, names)
    for table in (IN_SOURCE, *(table for first, table in SINCE.items() if not is_before(first))):
        for path, names in table.items():
            if missing := [name for name in names.split() if name not in _source(path)]:
                raise _refusal(f", whose {path} has no {missing[0]}")
    for place in functions.USES:
        path, class_name, name = place.replace(":", ".").rsplit(".", 2)
        _check_attributes(owner := getattr(_module(path), class_name), name)
        if (function := functions.undecorated(getattr(owner, name))).__module__.startswith("deepspeed."):
            _check_function(place, function)


@functools.cache
def _check_function(place: str, function: Any) -> None:
    if problem := functions.broken_promise(function, functions.USES[place]):
        raise _refusal(f", whose {place.partition(':')[2]} {problem}")


def untested_release() -> str | None:
    """Advice for a release that is accepted but not tested. A build from DeepSpeed's repository is such a one."""
    import deepspeed

    if deepspeed.__version__ in TESTED:
        return None
    return (
        f"DeepSpeed {deepspeed.__version__} has all that we rely on, but we have tested only {', '.join(TESTED)}. "
        "Run `deepspeed-ext verify` to check it on your devices."
    )


@functools.cache
def announce_untested_release() -> None:
    if advice := untested_release():
        announce(advice)


def check_instance(instance: Any) -> None:
    for cls in type(instance).__mro__:
        _check_attributes(instance, OF_INSTANCES.get(cls.__name__, ""))


def _installed() -> Version:
    import deepspeed

    return _release_of(deepspeed.__version__)


@functools.cache
def _release_of(version: str) -> Version:
    return Version(Version(version).base_version)


@functools.cache
def _source(path: str) -> str:
    return inspect.getsource(_module(path))


def _module(path: str) -> Any:
    try:
        return importlib.import_module(f"deepspeed.{path}".rstrip("."))
    except ImportError as error:
        raise _refusal(f", which has no module {path}") from error


def _check_attributes(owner: Any, names: str) -> None:
    for name in names.split():
        if not hasattr(owner, name):
            raise _refusal(f", whose {getattr(owner, '__name__', type(owner).__name__)} has no {name}")


def _refusal(detail: str) -> UnsupportedError:
    import deepspeed

    return UnsupportedError(
        f"deepspeed_ext supports deepspeed{SUPPORTED}, but found {deepspeed.__version__}{detail}. "
        f'Install a supported release: pip install "deepspeed{SUPPORTED}".'
    )
