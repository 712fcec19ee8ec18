"""transformers 5 has a loader of its own for stage 3. This adds the rules of the usual loader that it lacks.

That loader also gathers each module's weights before it overwrites them, so we send it only those that need it.
"""

import collections
import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any

import torch
from deepspeed import comm
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus

from .._torch import loads_plainly
from ..patching import Patches, replaced
from .broadcasts import broadcast_batch, in_batches


def complete_loader(patches: Patches) -> None:
    loader = sys.modules.get("transformers.integrations.deepspeed")
    if "transformers.modeling_utils" not in sys.modules or not hasattr(
        loader, "_apply_weight_conversions_to_state_dict"
    ):
        return
    model_class = sys.modules["transformers.modeling_utils"].PreTrainedModel
    load = model_class._load_pretrained_model

    @functools.wraps(load)
    def _load_pretrained_model(model: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not any(hasattr(param, "ds_shape") for param in model.parameters()):
            return load(model, *args, **kwargs)
        return _Load(model, loader).run(lambda: load(model, *args, **kwargs))

    if load.__code__ is not _load_pretrained_model.__code__:  # type: ignore[attr-defined]
        patches.set(model_class, "_load_pretrained_model", staticmethod(_load_pretrained_model))


class _Load:
    """Every rank knows the checkpoint's names and shapes, so all decide alike."""

    def __init__(self, model: Any, loader: Any) -> None:
        self._model, self._loader = model, loader
        self._core = importlib.import_module("transformers.core_model_loading")
        self._convert, self._rename = loader._apply_weight_conversions_to_state_dict, self._core.rename_source_key
        own: Any = {key: value for key, value in model.state_dict(keep_vars=True).items() if torch.is_tensor(value)}
        self._shapes = {key: value.ds_shape if hasattr(value, "ds_id") else value.shape for key, value in own.items()}
        self._plain, self._loaded = _plainly_loaded(model), set[str]()
        self._mismatched: dict[str, tuple[str, torch.Size, torch.Size]] = {}

    def run(self, load: Callable[[], Any]) -> Any:
        with (
            replaced(
                self._loader, _apply_weight_conversions_to_state_dict=self._apply_weight_conversions_to_state_dict
            ),
            replaced(self._core, rename_source_key=self._renamed),
        ):
            report, *_ = result = load()
        report.missing_keys -= self._mismatched.keys() | self._loaded
        report.mismatched_keys |= set(self._mismatched.values())
        # Saving reverts these. One that the load did not use would give names that never load again.
        if conversions := getattr(self._model, "_weight_conversions", None):
            self._model._weight_conversions = [c for c in conversions if not hasattr(c, "was_used") or c.was_used()]
        return result

    def _renamed(self, key: str, *args: Any, **kwargs: Any) -> tuple[str, Any]:
        """A name that fits the model only as it is stays as it is."""
        name, pattern = self._rename(key, *args, **kwargs)
        return (key, None) if key in self._shapes and name not in self._shapes else (name, pattern)

    def _apply_weight_conversions_to_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        converted = self._convert(*args, **kwargs)  # later releases yield it in parts
        if isinstance(converted, dict):
            return self._rest_of(converted)
        return filter(None, map(self._rest_of, converted))

    def _rest_of(self, part: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Loads the plain weights, whose values only rank 0 has."""
        part, prefix = self._fitting(part), getattr(self._model, "base_model_prefix", None)
        keys = sorted(key for key in part if key in self._plain and f"{prefix}.{key}" not in self._shapes)
        for batch in in_batches(keys, lambda key: self._plain[key].ds_numel * self._plain[key].ds_tensor.itemsize):
            _load_batch({self._plain[key]: part.pop(key) for key in batch})
        self._loaded.update(keys)
        return part

    def _fitting(self, part: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """What is left out is initialized anew under `ignore_mismatched_sizes=True`, and is an error otherwise."""
        for key in [key for key in part if key in self._shapes and part[key].shape != self._shapes[key]]:
            self._mismatched[key] = (key, part.pop(key).shape, self._shapes[key])
        return part


def _plainly_loaded(model: torch.nn.Module) -> dict[str, Any]:
    """The weights that a load does nothing to but copy, each into a partition that is all there is of it."""
    modules = model.named_modules(remove_duplicate=False)
    special = tuple(f"{name}." * bool(name) for name, module in modules if _loads_its_own_way(module))
    named = list(model.named_parameters(remove_duplicate=False))
    names = collections.Counter(param for _, param in named)
    return {key: p for key, p in named if names[p] == 1 and _is_plain_partition(p) and not key.startswith(special)}


def _loads_its_own_way(module: torch.nn.Module) -> bool:
    """The loader passes over one that has no weights of its own."""
    return not loads_plainly(module) and any(True for _ in module.parameters(recurse=False))


def _is_plain_partition(param: Any) -> bool:
    if getattr(param, "ds_status", None) is not ZeroParamStatus.NOT_AVAILABLE or not param.ds_numel:
        return False
    is_quantized = not param.ds_tensor.is_floating_point()
    is_elsewhere = param.ds_tensor.final_location is not None or param.ds_secondary_tensor is not None
    is_on_all_ranks = comm.get_world_size(param.ds_process_group) == comm.get_world_size()
    return is_on_all_ranks and not is_quantized and not is_elsewhere


@torch.no_grad()
def _load_batch(values: dict[Any, torch.Tensor]) -> None:
    device, is_source = get_accelerator().current_device_name(), comm.get_rank() == 0
    wholes = [
        value.to(device, param.ds_tensor.dtype).contiguous().view(-1)
        if is_source
        else torch.empty(param.ds_numel, dtype=param.ds_tensor.dtype, device=device)
        for param, value in values.items()
    ]
    broadcast_batch(wholes, 0, None)
    for param, whole in zip(values, wholes, strict=True):
        size = len(param.ds_tensor)
        own = whole[size * comm.get_rank(param.ds_process_group) :][:size]
        param.ds_tensor[: len(own)].copy_(own)
        param._is_hf_initialized = True
