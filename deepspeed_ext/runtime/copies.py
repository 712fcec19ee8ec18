"""Leaves the engine out of a copy of its model, whether `copy.deepcopy` or `torch.save` makes that."""

import functools
import weakref
from typing import Any

from torch import nn

from .._torch import HOOK_TABLES, PARAMETER_TABLE
from ..patching import Patches

_OF_THE_ENGINE = "ds_inflight_param_registry ds_external_parameters all_parameters pre_bwd_fn post_bwd_fn".split()


def leave_out_of_copies(model: nn.Module, patches: Patches) -> None:
    for module in model.modules():
        patches.set(module, "__getstate__", functools.partial(_state_of, weakref.ref(module)))
    for param in model.parameters():
        patches.set(param, "__getstate__", dict)


def _state_of(reference: Any) -> dict[str, Any]:
    module = reference()
    state: Any = module.__class__.__getstate__(module)
    state = {name: value for name, value in state.items() if name not in (*_OF_THE_ENGINE, "__getstate__")}
    state[PARAMETER_TABLE] = dict(state[PARAMETER_TABLE].items())
    for name in HOOK_TABLES:
        state[name] = type(state[name])((key, hook) for key, hook in state[name].items() if not _is_the_engines(hook))
    return state


def _is_the_engines(hook: Any) -> bool:
    return getattr(hook, "__module__", "").startswith(("deepspeed_ext.", "deepspeed.runtime."))
