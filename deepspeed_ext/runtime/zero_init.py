"""`zero.Init` after `patch()`: the weights that it partitions stay usable."""

import inspect
from typing import Any

import torch
from deepspeed.runtime.zero import partition_parameters

from ..config.reader import load_config
from ..config.settings import read_settings
from ..patching import Patches
from ..zero3.linear import use_torchs_own
from ..zero3.weight import Weight, emptied


class Init(partition_parameters.Init):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(super().__init__).bind(*args, **kwargs).arguments
        config = given.get("config") or given.get("config_dict_or_path")
        self._gathers_on_use = config is None or read_settings(load_config(config)[0]).gather_on_use
        super().__init__(*args, **kwargs)
        for module in given["module"].modules() if given.get("module") is not None else ():
            self._cover(module)

    def _enable_mem_efficient_linear(self) -> None:
        super()._enable_mem_efficient_linear()
        use_torchs_own(Patches())  # for good, as DeepSpeed's is

    def _post_init_method(self, module: torch.nn.Module) -> None:
        with emptied(module.parameters()):  # DeepSpeed casts those that the model wants in fp32
            super()._post_init_method(module)
        self._cover(module)

    def _cover(self, module: torch.nn.Module) -> None:
        for name, param in module.named_parameters(recurse=False) if self._gathers_on_use else ():
            if hasattr(param, "ds_id") and not (weight := Weight.of(param)).is_lazy:
                weight.access.name = f"the {name} of a {type(module).__name__}"
                weight.make_lazy()
