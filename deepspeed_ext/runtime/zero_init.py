"""`zero.Init` after `patch()`: with "gather_on_use" in its config, the weights that it partitions stay usable."""

import inspect
from typing import Any

import torch
from deepspeed.runtime.zero import partition_parameters

from ..config.reader import load_config
from ..config.settings import read_settings
from ..zero3.weight_on_use import WeightOnUse, weights_in


class Init(partition_parameters.Init):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(super().__init__).bind(*args, **kwargs).arguments
        config = given.get("config") or given.get("config_dict_or_path")
        self._gathers_on_use = config is None or read_settings(load_config(config)[0]).gather_on_use
        super().__init__(*args, **kwargs)
        for module in given["module"].modules() if given.get("module") is not None else ():
            self._cover(module)

    def _post_init_method(self, module: torch.nn.Module) -> None:
        earlier = weights_in(module.parameters())
        for weight in earlier:  # DeepSpeed casts those that the model wants in fp32
            weight.suspend()
        super()._post_init_method(module)
        for weight in earlier:
            weight.resume()
        self._cover(module)

    def _cover(self, module: torch.nn.Module) -> None:
        for name, param in module.named_parameters(recurse=False) if self._gathers_on_use else ():
            if not weights_in([param]) and WeightOnUse.is_possible(param):
                WeightOnUse(param, f"the {name} of a {type(module).__name__}")
