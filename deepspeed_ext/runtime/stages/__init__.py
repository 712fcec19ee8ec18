"""One module for each of DeepSpeed's optimizers: who owns which elements, where they are stored, and our subclass."""

from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from deepspeed.runtime.fp16.fused_optimizer import FP16_Optimizer
from deepspeed.runtime.fp16.unfused_optimizer import FP16_UnfusedOptimizer
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

from ...compat.names import check_instance
from ...config.settings import Settings
from ...training.adapter import EngineAdapter
from ...training.stage import Stage
from .bf16 import Bf16Stage
from .stage0 import FusedStage0, Stage0, UnfusedStage0
from .stage1_2 import Stage1And2
from .stage3 import Stage3

__all__ = ["STAGE_OF_WRAPPER", "stage_of"]

STAGE_OF_WRAPPER: dict[type, type[Stage]] = {
    FP16_Optimizer: FusedStage0,
    FP16_UnfusedOptimizer: UnfusedStage0,
    BF16_Optimizer: Bf16Stage,
    DeepSpeedZeroOptimizer: Stage1And2,
    DeepSpeedZeroOptimizer_Stage3: Stage3,
}


def stage_of(adapter: EngineAdapter, settings: Settings) -> Stage:
    if not adapter.is_wrapped:
        return Stage(adapter, settings) if adapter.basic_optimizer is None else Stage0(adapter, settings)
    check_instance(adapter.optimizer)
    return STAGE_OF_WRAPPER[type(adapter.optimizer)](adapter, settings)
