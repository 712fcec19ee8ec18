"""`zero.Init` after `patch()`: the weights that it partitions stay usable."""

import contextlib
import inspect
from typing import Any

import torch
from deepspeed import comm
from deepspeed.runtime.zero import DeepSpeedTensorOverride, partition_parameters

from .._torch import version_of
from ..config.reader import load_config
from ..config.settings import read_settings
from ..patching import Patches, replaced
from ..zero3.lazy_weight import weight_of
from ..zero3.linear import use_torchs_own
from ..zero3.weight import emptied
from .constructors import LateRounding, also_from_data
from .from_pretrained import complete_loader


class Init(partition_parameters.Init):
    patches = Patches()  # of transformers, which only a program that gets here needs imported

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(super().__init__).bind(*args, **kwargs).arguments
        config = given.get("config") or given.get("config_dict_or_path")
        self._gathers_on_use = config is None or read_settings(load_config(config)[0]).gather_on_use
        super().__init__(*args, **kwargs)
        self._rounding, self._until_exit = LateRounding(self.dtype), contextlib.ExitStack()
        for module in given["module"].modules() if given.get("module") is not None else ():
            self._cover(module)

    def patch_init_and_builtins(self) -> None:
        complete_loader(self.patches)
        overrides = set(self.tensor_overrides or ())
        if DeepSpeedTensorOverride.dtype in overrides and self.dtype != torch.get_default_dtype():
            self._until_exit.enter_context(replaced(self, tensor_overrides=overrides - {DeepSpeedTensorOverride.dtype}))
            self._until_exit.enter_context(self._rounding.in_force())
        super().patch_init_and_builtins()
        if self.tensor_overrides:
            torch.Tensor.__new__ = also_from_data(torch.Tensor.__new__)  # type: ignore[method-assign, assignment]

    def unpatch_init_and_builtins(self) -> None:
        super().unpatch_init_and_builtins()
        self._until_exit.close()

    def _enable_mem_efficient_linear(self) -> None:
        super()._enable_mem_efficient_linear()
        use_torchs_own(Patches())  # for good, as DeepSpeed's is

    def _post_init_method(self, module: torch.nn.Module) -> None:
        self._rounding.round(list(module.buffers()))
        sending = replaced(comm, broadcast=lambda *args: None) if _is_blank(module) else contextlib.nullcontext()
        with sending, emptied(module.parameters()):  # DeepSpeed casts those that the model wants in fp32
            super()._post_init_method(module)
        self._cover(module)

    def _cover(self, module: torch.nn.Module) -> None:
        for name, param in module.named_parameters(recurse=False) if self._gathers_on_use else ():
            if hasattr(param, "ds_id") and not (weight := weight_of(param)).is_lazy:
                weight.access.name = f"the {name} of a {type(module).__name__}"
                weight.make_lazy()


def _is_blank(module: torch.nn.Module) -> bool:
    """`from_pretrained` turns the initializers off, so the first rank has no values to send for most of the model."""
    return type(module) is torch.nn.Linear and not any(p.is_inference() or version_of(p) for p in module.parameters())
