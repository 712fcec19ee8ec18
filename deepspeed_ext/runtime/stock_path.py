"""DeepSpeed features that move gradients their own way. With one of them on, the engine is DeepSpeed's."""

import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch

from .._torch import overrides_operators
from ..compat.releases import features_with_own_path
from ..training.adapter import EngineAdapter
from .stages import STAGE_OF_WRAPPER

# What a framework would have made of an optimizer for DeepSpeed, had we not kept the program's own for our path.
substitutes: "weakref.WeakKeyDictionary[Any, Callable[[Any], Any]]" = weakref.WeakKeyDictionary()


def is_deepspeeds_muon(optimizer: object) -> bool:
    module = sys.modules.get("deepspeed.runtime.zero.muon.muon_optimizer")  # slow to import
    return module is not None and isinstance(optimizer, module.MuonWithAuxAdam)


def _is_trained_subclass(param: torch.Tensor) -> bool:
    """Such a tensor has no memory of its own that our kernels could read."""
    return param.requires_grad and overrides_operators(param)


def feature_in_config(engine: Any) -> str | None:
    """Those that can be told before DeepSpeed has built its optimizer."""
    zero = engine._config.zero_config
    features = {
        "ZenFlow": zero.zenflow is not None,
        "SuperOffload": engine.super_offload(),
        **features_with_own_path(engine),
        "training of tensor subclasses, as in TorchAO's FP8": any(
            map(_is_trained_subclass, engine.module.parameters())
        ),
        "DeepCompile": engine.is_deepcompile_enabled(),
        "AutoEP": engine._config.expert_parallel_config.enabled,
        "quantized gradients": zero.zero_quantized_gradients,
        "quantized weights": zero.zero_quantized_weights or zero.zero_quantized_nontrainable_weights,
    }
    return next(filter(features.get, features), None)


def feature_with_own_path(adapter: EngineAdapter) -> str | None:
    engine, optimizer = adapter.engine, adapter.optimizer
    master_dtype = getattr(optimizer, "master_weights_and_grads_dtype", torch.float32)
    features = {
        "Muon under ZeRO": adapter.zero_stage > 0 and is_deepspeeds_muon(engine.basic_optimizer),
        "offloaded 16-bit master gradients with fp32 accumulation": (
            engine.zero_use_cpu_optimizer() and master_dtype != torch.float32 == engine.get_data_types()[1]
        ),
        type(optimizer).__name__: adapter.is_wrapped and type(optimizer) not in STAGE_OF_WRAPPER,
    }
    return feature_in_config(engine) or next(filter(features.get, features), None)
