"""transformers 5 has a loader of its own for stage 3. This adds the rules of the usual loader that it lacks."""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any

import torch

from ..patching import Patches, replaced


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
        own = model.state_dict(keep_vars=True).items()
        self._shapes = {key: getattr(value, "ds_shape", value.shape) for key, value in own if torch.is_tensor(value)}
        self._mismatched: dict[str, tuple[str, torch.Size, torch.Size]] = {}

    def run(self, load: Callable[[], Any]) -> Any:
        with (
            replaced(
                self._loader, _apply_weight_conversions_to_state_dict=self._apply_weight_conversions_to_state_dict
            ),
            replaced(self._core, rename_source_key=self._renamed),
        ):
            report, *_ = result = load()
        report.missing_keys -= self._mismatched.keys()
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
        return self._fitting(converted) if isinstance(converted, dict) else map(self._fitting, converted)

    def _fitting(self, part: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """What is left out is initialized anew under `ignore_mismatched_sizes=True`, and is an error otherwise."""
        for key in [key for key in part if key in self._shapes and part[key].shape != self._shapes[key]]:
            self._mismatched[key] = (key, part.pop(key).shape, self._shapes[key])
        return part
