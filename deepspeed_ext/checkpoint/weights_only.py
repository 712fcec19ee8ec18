"""Loads a ZeRO-3 checkpoint into an engine that has no optimizer, as Lightning's `test(ckpt_path=...)` does.

The weights lie in the optimizer's files, which DeepSpeed can load only into an optimizer.
"""

import inspect
from collections.abc import Callable
from typing import Any

import deepspeed
import torch
from deepspeed.checkpoint.constants import FROZEN_PARAM_FRAGMENTS
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

from ..errors import ArgumentError, UnsupportedError
from ..log import listing
from ..patching import replaced
from ..zero3.disk import has_swap_files
from ..zero3.params import full_shape


def load_weights_only(engine: DeepSpeedEngine, load_checkpoint: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Runs DeepSpeed's `load_checkpoint`, with its two steps that touch the model replaced."""
    call = inspect.signature(DeepSpeedEngine.load_checkpoint.__get__(engine)).bind(*args, **kwargs)
    call.apply_defaults()
    given, state = call.arguments, {}
    if given["custom_load_fn"] is not None:
        raise ArgumentError("On stage 3, load_checkpoint() takes a custom_load_fn only if the engine has an optimizer.")

    def keep_state(checkpoint: dict[str, Any], **unused: Any) -> None:
        frozen = (checkpoint.get(FROZEN_PARAM_FRAGMENTS) or {}).values()
        if has_swap_files(checkpoint) or not all(fragment.dim() for fragment in frozen):  # stand-ins have none
            raise UnsupportedError("A checkpoint with NVMe offload can be loaded only by an engine with an optimizer.")
        state.update(checkpoint["module"])

    def load_model(load_dir: str, tag: str, **unused: Any) -> bool:
        weights = get_fp32_state_dict_from_zero_checkpoint(load_dir, tag, lazy_mode=True)
        _load(engine.module, state, weights, given["load_module_strict"])
        return True

    steps = {"load_module_state_dict": keep_state, "_load_zero_checkpoint": load_model}
    with replaced(engine, zero_nvme_offload_optimizer=lambda: False, **steps):
        # With other values, some releases read the weights on their own.
        return load_checkpoint(**given | {"load_optimizer_states": True, "load_module_only": False})


@torch.no_grad()
def _load(model: torch.nn.Module, state: dict[str, Any], weights: dict[str, Any], strict: bool) -> None:
    """`state` has the buffers, and no more than the parameters' names. Only one weight is whole at a time."""
    params: dict[str, Any] = dict(model.named_parameters())
    problems = [name for name in params if name in weights and weights[name].shape != full_shape(params[name])]
    if strict:
        problems += sorted(model.state_dict().keys() ^ state.keys() | params.keys() - weights.keys())
    if problems:
        raise ArgumentError(f"The checkpoint does not fit the model in {listing(problems)}. Nothing was loaded.")
    aliases = dict(model.named_parameters(remove_duplicate=False))
    model.load_state_dict({name: value for name, value in state.items() if name not in aliases}, strict=False)
    for name in filter(weights.__contains__, params):
        with deepspeed.zero.GatheredParameters(params[name], modifier_rank=0):
            if torch.distributed.get_rank(params[name].ds_process_group) == 0:
                params[name].copy_(weights[name].contiguous())
