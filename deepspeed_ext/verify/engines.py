"""Trains the small model under an engine, ours or DeepSpeed's: once to watch it, and once to time it."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.swap_tensor import partitioned_param_swapper

from .. import DeepSpeedExtError, full_param
from ..patching import replaced
from .config import SMALLEST_SWAP, Config, own_swap_folders
from .memory import PeakMemory
from .model import Size, Transformer
from .twin import UPDATES, Tensors, Trace

_TIMED_UPDATES = 3


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_bytes: int | None


@dataclass(frozen=True)
class Trainer:
    initialize: Callable[..., Any]
    config: Config
    size: Size

    def watch(self) -> tuple[Trace, str | None]:
        """Also returns why the gradients could not be read, if the engine says that they cannot."""
        trace, refusal = Trace(), None

        def read(engine: Any) -> None:
            trace.gradients.append({name: grad.cpu() for name, grad in engine.grads.items()})

        with self._engine() as engine:
            try:
                if hasattr(engine, "register_step_hook"):
                    engine.register_step_hook(read)
            except DeepSpeedExtError as error:
                refusal = str(error)
            for update in range(UPDATES):
                self._update(engine, update)
                if (norm := engine.get_global_grad_norm()) is not None:
                    trace.norms.append(float(norm))
            trace.weights = _weights(engine)
        return trace, refusal

    def time(self) -> tuple[Tensors, Cost]:
        """Also returns the weights that `watch` should end with. No read waits for the device here and hides a race."""
        memory, seconds = PeakMemory(), []
        with self._engine() as engine:
            for update in range(UPDATES):
                self._update(engine, update)
            peak_bytes, weights = memory.bytes(), _weights(engine)
            for update in range(UPDATES, UPDATES + _TIMED_UPDATES):
                dist.barrier()
                get_accelerator().synchronize()
                start = time.perf_counter()
                self._update(engine, update)
                get_accelerator().synchronize()
                seconds.append(time.perf_counter() - start)
        return weights, Cost(statistics.median(seconds), peak_bytes)

    @contextlib.contextmanager
    def _engine(self) -> Iterator[Any]:
        linear, model = torch.nn.functional.linear, Transformer(self.size)
        try:
            swapping = replaced(partitioned_param_swapper, MIN_AIO_BYTES=SMALLEST_SWAP)
            with swapping, own_swap_folders(self.config) as config:
                engine, *_ = self.initialize(model=model, model_parameters=list(model.parameters()), config=config)
                yield engine
                engine.destroy()
        finally:
            torch.nn.functional.linear = linear  # ZeRO-3 replaces it for the whole process

    def _update(self, engine: Any, update: int) -> None:
        micro_steps = self.config["gradient_accumulation_steps"]
        for number in range(update * micro_steps, (update + 1) * micro_steps):
            tokens = self.size.tokens(number, dist.get_rank()).to(engine.device, non_blocking=True)
            engine.backward(engine(tokens))
            engine.step()


@torch.no_grad()
def _weights(engine: Any) -> Tensors:
    return {name: full_param(p).to("cpu", torch.float32, copy=True) for name, p in engine.module.named_parameters()}
