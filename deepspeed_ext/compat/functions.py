"""What the package relies on inside DeepSpeed's functions: the names that we replace, and results that we drop.

A name that is gone would leave our replacement without effect, and a result that is now used would be our `None`.
"""

import ast
import inspect
import textwrap
from types import CodeType
from typing import Any

ENGINE = "runtime.engine:DeepSpeedEngine"
STAGE_2 = "runtime.zero.stage_1_and_2:DeepSpeedZeroOptimizer"
STAGE_3 = "runtime.zero.stage3:DeepSpeedZeroOptimizer_Stage3"

# By function, the names that it must use. Of `a|b`, it must use one. `a;` is a call whose result it must not use.
# tests/local/test_private_names.py fails on a replaced name that is missing here.
USES = {
    f"{ENGINE}._do_optimizer_sanity_check": "is_zero_supported_optimizer",
    f"{ENGINE}._forward_prologue": "zero_optimization_partition_weights",
    f"{ENGINE}._forward_epilogue": "zero_optimization_partition_weights",
    f"{ENGINE}._backward_epilogue": "enable_backward_allreduce allreduce_gradients;",
    f"{ENGINE}.step": """zero_optimization_partition_gradients enable_backward_allreduce _take_model_step;
        _commit_decoupled_checkpoint;""",
    f"{ENGINE}._take_model_step": "optimizer clip_fp32_gradients torch_autocast_z0_gradscaler _global_grad_norm",
    f"{ENGINE}.save_checkpoint": "_optimizer_has_ckpt_event_epilogue _checkpoint_tag_validation; barrier;",
    f"{ENGINE}._save_zero_checkpoint": "checkpoint_engine save;",
    f"{ENGINE}.load_checkpoint": "_load_checkpoint _load_zero_checkpoint",
    f"{ENGINE}._load_checkpoint": "_get_all_ckpt_names checkpoint_engine optimizer",
    f"{ENGINE}._get_all_zero_checkpoints": "_get_all_zero_checkpoint_names",
    "runtime.bf16_optimizer:BF16_Optimizer.step": "get_global_norm_of_tensors",
    "runtime.fp16.fused_optimizer:FP16_Optimizer.initialize_optimizer_states": "step;",
    "runtime.fp16.fused_optimizer:FP16_Optimizer.step": """overflow_checker get_flattened_grad_norm get_global_norm
        _update_scale;""",
    "runtime.fp16.unfused_optimizer:FP16_UnfusedOptimizer.initialize_optimizer_states": "step;",
    "runtime.fp16.unfused_optimizer:FP16_UnfusedOptimizer.step": """overflow_checker get_weight_norm|_shared_grads_norm
        get_global_norm _update_scale;""",
    f"{STAGE_2}.step": """all_gather_dp_groups; check_overflow; scaled_global_norm unscale_and_clip_grads;
        _update_scale; _get_preflattened_grad_partition""",
    f"{STAGE_2}._optimizer_step": "torch_autocast_gradscaler",
    f"{STAGE_2}._link_all_hp_params": "bit16_groups",
    f"{STAGE_3}.step": "_get_norm_groups unscale_and_clip_grads; _release_sub_group; _post_step;",
    f"{STAGE_3}._optimizer_step": "torch_autocast_gradscaler",
    f"{STAGE_3}._overflow_check_and_loss_scale_update": "_update_scale|_loss_scale_update_and_overflow_cleanup",
    f"{STAGE_3}._prepare_sub_group": "_swappable_optimizer_subgroup",
}


def broken_promise(function: Any, uses: str) -> str | None:
    """Completes "... whose function", or returns None if the function is as we need it."""
    used = names_in(function.__code__)
    for use in uses.split():
        if used.isdisjoint(use.rstrip(";").split("|")):
            return f"does not use {use.rstrip(';')}"
    if dropped := {use[:-1] for use in uses.split() if use.endswith(";")}:
        nodes = list(ast.walk(ast.parse("if True:\n" + textwrap.indent(inspect.getsource(function), " "))))
        statements = {id(node.value) for node in nodes if isinstance(node, ast.Expr)}
        for call in (node for node in nodes if isinstance(node, ast.Call) and id(node) not in statements):
            if (name := ast.unparse(call.func).rpartition(".")[2]) in dropped:
                return f"uses the result of {name}"
    return None


def undecorated(function: Any) -> Any:
    """Also sees through DeepSpeed's decorator for NVTX ranges, which does not say what it wraps."""
    inner = inspect.getclosurevars(function).nonlocals.get("func") if function.__name__ == "wrapped_fn" else None
    return inspect.unwrap(inner or function)


def names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)))
