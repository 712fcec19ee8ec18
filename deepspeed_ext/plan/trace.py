"""Trains one job on the hollow device, in a process of its own."""

import contextlib
import functools
import gc
import multiprocessing
import signal
import traceback
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..entry import initialize
from ..errors import DeepSpeedExtError
from ..training.memory import held_blocks
from . import device, operators
from .job import Job, Loss
from .ledger import LEDGER

_MOST_SECONDS = 15  # of the processor's time, for one forward and backward pass
_jobs: list[Job] = []  # a forked process finds its job here, since the user's function need not pickle


@dataclass(frozen=True)
class Plan:
    bytes: dict[str, dict[str, int]]
    parameters: int
    trainable: int
    guess: str | None  # where the forward pass has depended on values
    untraced: str | None = None  # why there are no activations

    @property
    def peak(self) -> int:
        return self.bytes["device"]["peak"]


class _Untraceable(DeepSpeedExtError):
    """A forward or backward pass has failed."""


def best_plan(job: Job) -> Plan:
    try:
        return trace(job, None)
    except _Untraceable as error:
        return trace(job, str(error))


def trace(job: Job, untraced: str | None) -> Plan:
    """With a reason why the model cannot be traced, it leaves out the activations."""
    _jobs[:] = [job]
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        try:
            return process.submit(_trace, untraced).result()
        except BrokenProcessPool:
            raise _Untraceable("the plan's process crashed, as in a kernel that uses a tensor's address") from None


def _trace(untraced: str | None) -> Plan:
    gc.freeze()
    device.join_ranks((job := _jobs[0]).gpus)
    with operators.HollowHost():
        with _explained("The model could not be built"):
            model, config, loss_of = job.build(device.DEVICE)
        sizes = [(param.numel(), param.requires_grad) for param in model.parameters()]
        if untraced:
            model, loss_of = _WeightsOnly(model), lambda engine: engine()
        with _explained("DeepSpeed refuses this model and config"):
            trained = [param for param in model.parameters() if param.requires_grad]
            engine = initialize(model=model, model_parameters=trained, config=config)[0]
        _update(engine, loss_of, 1)  # which makes the optimizer's state, and shows stage 3 what to prefetch
    gc.collect()
    LEDGER.forget_history()
    _update(engine, loss_of, min(engine.gradient_accumulation_steps(), 2))  # a longer window holds no more
    counts = sum(numel for numel, _ in sizes), sum(numel for numel, trains in sizes if trains)
    return Plan(LEDGER.peaks(), *counts, next(iter(operators.guesses), None), untraced)


def _update(engine: Any, loss_of: Loss, micro_batches: int) -> None:
    for number in range(1, micro_batches + 1):
        engine.set_gradient_accumulation_boundary(number == micro_batches)
        LEDGER.kind = "activations"
        with _explained("", _Untraceable):
            _forward_and_backward(engine, loss_of)
        LEDGER.kind = "buffers"
        _label(engine)
        with _explained("The update could not be traced"), operators.HollowHost():
            engine.step()
    if engine.skipped_steps:
        raise DeepSpeedExtError("The update could not be traced: the engine skipped it.")
    _label(engine)


def _forward_and_backward(engine: Any, loss_of: Loss) -> None:
    def give_up(*unused: Any) -> None:
        raise DeepSpeedExtError(f"one pass takes over {_MOST_SECONDS} seconds, as with a loop over the tokens")

    signal.signal(signal.SIGPROF, give_up)
    signal.setitimer(signal.ITIMER_PROF, _MOST_SECONDS, 1)
    try:
        engine.backward(loss_of(engine))
    except SystemError as error:
        raise next(iter(device.taken_errors), error) from None
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _label(engine: Any) -> None:
    if (training := engine._training) is None:
        raise DeepSpeedExtError(f"{engine._stock_feature} runs on DeepSpeed's own path, which cannot be planned.")
    for address, block in held_blocks(training.stage, training.window).items():
        if found := LEDGER.live.get(address):
            found.kind = block.kind


@contextlib.contextmanager
def _explained(what: str, kind: type[DeepSpeedExtError] = DeepSpeedExtError) -> Any:
    try:
        yield
    except Exception as error:
        where = operators.models_line(traceback.extract_tb(error.__traceback__)[1:])
        cause = str(error) if isinstance(error, DeepSpeedExtError) else f"{type(error).__name__}: {error}"
        raise kind(f"{what}{': ' * bool(what)}{cause.strip():.400}{f' (at {where})' * bool(where)}") from error


class _WeightsOnly(nn.Module):
    """For a model that cannot be traced: uses each module's weights in turn, and nothing else."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        for module in model.modules():
            module.forward = functools.partial(self._sum, module)

    def forward(self) -> torch.Tensor:
        return self.model()

    @staticmethod
    def _sum(module: nn.Module) -> Any:
        own = (param.sum() for param in module.parameters(recurse=False) if param.is_floating_point())
        return sum(own) + sum(map(nn.Module.__call__, module.children()))
