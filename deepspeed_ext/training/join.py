"""Lets ranks with fewer batches wait at the end of the loop, and take part in the others' updates from there."""

import contextlib
import numbers
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..comm.ops import Kind, Op
from ..errors import UnsupportedError
from ..gradients import phase
from ..gradients.window import Window
from ..log import WarnOnce
from .accumulation import Accumulation
from .adapter import EngineAdapter

_REDUCTIONS = (Kind.REDUCE, Kind.REDUCE_ON_REQUEST, Kind.LEAVE_COALESCING, Kind.CHECK_OVERFLOW)
_open_blocks: list["Join"] = []  # of all engines


class Join:
    """Owns the count of updates that this rank's program has missed."""

    def __init__(self, adapter: EngineAdapter, window: Window, accumulation: Accumulation) -> None:
        self._adapter, self._window, self._accumulation = adapter, window, accumulation
        self._rank_sync, self._warn = window.comm.rank_sync, WarnOnce()
        self._missed = 0
        self.is_following = False
        self.follow_clipping: Callable[[], object] = lambda: None

    @property
    def has_missed_updates(self) -> bool:
        return self._missed > 0

    @contextlib.contextmanager
    def block(self) -> Iterator[None]:
        self._accumulation.require("engine.join()", phase.UPDATE)
        if self._adapter.model_parallel_group() is not None or self._adapter.has_experts():
            raise UnsupportedError(
                "engine.join() cannot stand in for the collectives of tensor, pipeline or expert parallelism. "
                "Give every rank the same number of batches."
            )
        _open_blocks.append(self)
        try:
            yield
            while (op := self._rank_sync.await_others()) is not None:
                ours = (each for each in _open_blocks if each._rank_sync is self._rank_sync)
                next((each for each in ours if each._window.comm.engine_number == op.engine), self)._follow(op)
            self._accumulation.catch_up(*max(self._rank_sync.collect(self._accumulation.place())))
        finally:
            _open_blocks.remove(self)

    def share_options(self) -> None:
        """Before an update, on all ranks. A scheduler that the program steps has stood still on those that joined."""
        groups = getattr(self._adapter.basic_optimizer, "param_groups", [])
        own = [_options_of(group) for group in groups]
        everyones = self._rank_sync.collect([self.is_following, self._missed, own])
        *_, options = min(everyones, key=lambda each: each[:2])
        if any(not is_following and theirs != options for is_following, _, theirs in everyones):
            self._warn(
                "a learning-rate scheduler has fallen behind on a rank that ran out of batches, so all ranks follow "
                "the one that has missed the fewest updates. Pass the scheduler to initialize(), and none falls behind."
            )
        for group, old, new in zip(groups, own, options, strict=True):
            for key in (key for key in old.keys() & new.keys() if old[key] != new[key]):
                if isinstance(group[key], torch.Tensor):
                    group[key].fill_(new[key])
                else:
                    group[key] = tuple(new[key]) if isinstance(group[key], tuple) else new[key]

    def _follow(self, op: Op) -> None:
        if op.kind in _REDUCTIONS:
            self._window.sync(Op(op.kind))
        elif op.kind is Kind.DISCARD:
            self._accumulation.discard()
        elif op.kind in (Kind.STEP, Kind.CLIP):
            self._missed, self.is_following = self._missed + (op.kind is Kind.STEP), True
            try:
                self._adapter.step_at_boundary() if op.kind is Kind.STEP else self.follow_clipping()
            finally:
                self.is_following = False
        else:
            self._rank_sync.check(Op(Kind.STAY_JOINED))  # which raises on all ranks


def _options_of(group: dict[str, Any]) -> dict[str, Any]:
    """Those that a scheduler may set. An optimizer's own counters are integers."""
    options: dict[str, Any] = {}
    for key, value in group.items():
        if key == "lr" or (isinstance(value, numbers.Real) and not isinstance(value, numbers.Integral)):
            options[key] = value if value is None else float(value)
        elif isinstance(value, tuple | list) and value and all(isinstance(item, float) for item in value):
            options[key] = list(value)
    return options
