"""The pipeline engines. Their schedules hold all gradients back, and then ask for the reduction."""

import contextlib
from typing import Any

import torch
from deepspeed.runtime.pipe import engine as stock
from deepspeed.runtime.pipe import schedule

from ..compat.releases import dualpipev
from ..errors import UnsupportedError
from ..gradients.param_index import Select
from ..gradients.probe import Probe
from .engine import Engine


def _reduce_tied_grads(self: "PipelineEngine") -> None:
    """DeepSpeed looks for them in `.grad`, where they are not if they accumulate in another dtype."""
    if self._training is None:
        return stock.PipelineEngine._exec_reduce_tied_grads(self)
    window = self._training.window
    with window.borrow_grads():
        for weight, group in self.module.get_tied_weights_and_groups():
            if (layout := window.layout_of.get(id(weight))) is not None and weight.requires_grad:
                torch.distributed.all_reduce(window.reducer.local.for_writing(layout), group=group)


class PipelineEngine(stock.PipelineEngine, Engine):
    """Ours comes second, so that DeepSpeed's calls of `super()` reach it."""

    _INSTRUCTION_MAP = stock.PipelineEngine._INSTRUCTION_MAP | {schedule.ReduceTiedGrads: _reduce_tied_grads}

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self._training is not None:
            self.using_bf16_optimizer = False  # no special handling: the window serves that optimizer too

    def probe(self, select: Select = None, average: bool = True) -> contextlib.AbstractContextManager[Probe]:
        raise UnsupportedError("engine.probe() is not available in a pipeline, where only train_batch() runs backward.")


# By the names under which `deepspeed.initialize` looks for them.
PIPELINE_ENGINES: dict[str, type[Engine]] = {"PipelineEngine": PipelineEngine}

if dualpipev is not None:

    class DualPipeVEngine(dualpipev.DualPipeVEngine, PipelineEngine):
        _INSTRUCTION_MAP = dualpipev.DualPipeVEngine._INSTRUCTION_MAP | {schedule.ReduceTiedGrads: _reduce_tied_grads}

    PIPELINE_ENGINES["DualPipeVEngine"] = DualPipeVEngine
