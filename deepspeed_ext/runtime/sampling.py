"""Opens a per-sample capture on an engine, in training or inside a probe."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._torch import inside_autograd
from ..errors import ArgumentError, UnsupportedError
from ..gradients import phase
from ..gradients.against import Against
from ..gradients.param_index import Named, Select
from ..gradients.probe import ProbeReader, ProbeReceiver
from ..monitor.batches import is_packed
from ..monitor.samples import SampleWatch
from ..per_sample.capture import Capture, Host
from ..per_sample.results import Findings, Samples
from ..training.adapter import EngineAdapter
from .parts import Training


@contextlib.contextmanager
def sampling(
    training: Training,
    select: Select,
    against: object,
    wants_documents: Callable[[dict[str, Any]], bool],
    after_backward: Callable[[Findings], None] = lambda _: None,
) -> Iterator[Samples]:
    adapter, index, receivers = training.adapter, training.param_index, training.receivers
    receiver = training.receiver
    probe = receiver if isinstance(receiver, ProbeReceiver) else None
    if adapter.is_pipeline():
        raise UnsupportedError("Per-sample gradients are not available in a pipeline, where no rank sees a whole one.")
    receiver.window.phases.require("engine.per_sample()", phase.REDUCE)
    trainable = probe.trainable if probe else {param for param in index.params.values() if param.requires_grad}
    frozen = {id(p) for p in index.params.values() if p not in trainable and not (probe and probe.has_selected(p))}

    def choose() -> Named:
        selected = {n: p for n, p in index.params.items() if p in trainable} if select is None else index.many(select)
        if all(id(param) in frozen for param in selected.values()):
            raise ArgumentError("engine.per_sample() needs a trainable parameter, and the selection has none.")
        return selected

    selected, wholes = _choose_against(training, choose, against) if against is not None else (choose(), None)
    weights = {name: index.full_shape(param) for name, param in selected.items() if id(param) not in frozen}
    with_dots = None if wholes is None else {name for name in weights if wholes.has(name)}
    findings = Findings(adapter.module, selected, frozen, with_dots, training.comm.device)
    host = Host(
        scale=functools.partial(_backward_scale, adapter) if probe is None else lambda: 1.0,
        is_paused=lambda: receivers[-1] is not receiver,  # a probe inside the block is not part of it
        after_backward=after_backward,
        wants_documents=wants_documents,
        against=None if wholes is None else wholes.reading,
    )
    with contextlib.ExitStack() as undo:
        if probe is not None:
            undo.enter_context(probe.in_graph([selected[name] for name in weights]))
        undo.enter_context(Capture(findings, weights, host).active())
        yield Samples(findings, index.many)


def watch_samples(training: Training) -> SampleWatch | None:
    """For `monitor.samples`, before a forward pass. Returns the watch if that pass is one for it."""
    recorder, monitor = training.recorder, training.settings.monitor
    if recorder is None or recorder.samples is None or monitor is None:
        return None
    if not torch.is_grad_enabled() or isinstance(training.receiver, ProbeReceiver) or inside_autograd():
        return None
    if not recorder.is_due(training.adapter.updates() + 1):
        recorder.samples.close()
        return None
    recorder.samples.open(functools.partial(sampling, training, monitor.select, None, is_packed))
    return recorder.samples


def _choose_against(training: Training, choose: Callable[[], Named], against: object) -> tuple[Named, Against]:
    if not isinstance(against, ProbeReader):
        raise ArgumentError(f"`against` takes a probe's `grads`, not a {type(against).__name__}.")
    return against.as_against(training.param_index, training.receiver.window, choose)


def _backward_scale(adapter: EngineAdapter) -> float:
    """The factor on the backward pass that is about to start. In the program's own, only the weights' hooks divide."""
    if (driving := adapter.driving_engine()) is not None:
        return driving.loss_scale() / driving.loss_divisor
    return adapter.loss_scale() if adapter.loss_is_scaled else 1.0
