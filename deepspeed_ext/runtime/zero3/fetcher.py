"""Decides when ZeRO-3 parameters are whole: around their module's forward, and again around its backward.

Note [Same path]
A gather needs every rank, so ranks must run the modules that have something to gather in the same order. Each such
use goes on the agreement's trail, and each gather follows a meeting, which compares the trails. All that is decided
here depends only on the trail, so ranks with equal trails gather and release alike.

Note [Release in backward]
Autograd runs, of the nodes that are ready, the one created last. So when backward reaches the output of a call,
every call that began after that one ended is through. This needs no hook on a module's inputs, which would never fire
for inputs that need no gradient.
"""

import contextlib
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ...gradients.window import after_this_backward, inside_autograd
from ...reduction.agreement import Agreement
from .params import AVAILABLE, is_gathered_by_user
from .pool import Pool
from .trace import Trace, Use

_ADVICE = (
    "Under ZeRO-3 all ranks must gather the same modules in the same order. Mark the module that chooses between them "
    "as a leaf, so that it is gathered whole: call deepspeed.utils.set_z3_leaf_modules(model, [TheModuleClass]) "
    'before initialize, or list its name under "zero_optimization": {"leaf_module": {"names": [...]}}.'
)


class Limits(NamedTuple):
    """DeepSpeed's `stage3_*` settings, in elements."""

    prefetch: int
    reuse_distance: int
    live: int


class Unit(NamedTuple):
    """A module, and the parameters that are gathered for it."""

    label: str
    params: list[Any]
    is_root: bool


@dataclass(eq=False)
class Call:
    """One forward of a unit. `params` also gains those of other modules that it reaches for."""

    unit: Unit
    params: list[Any]
    start: int
    end: int = 0


class Fetcher:
    def __init__(self, pool: Pool, agreement: Agreement, limits: Limits) -> None:
        self.pool, self._agreement, self._limits = pool, agreement, limits
        self.before_gradients: Callable[[int], None] = lambda numel: None
        self.calls: list[Call] = []  # the forward passes under way, outermost first
        self._trace, self._other_trace = Trace(), Trace()  # training's and the probes'
        self._clock = itertools.count()
        self._users: Counter[int] = Counter()
        self._in_backward: dict[int, list[Call]] = {}  # by autograd's graph task
        self._pinned: dict[int, Any] = {}
        self._recomputed: list[Any] = []
        self._recomputing = self._is_probing = False
        self._mismatches = agreement.mismatches

    def begin_forward(self, unit: Unit, params: list[Any]) -> None:
        if inside_autograd():
            self._note_recomputation()
        elif unit.is_root and not self.calls:
            self._begin_pass()
        call = Call(unit, [], next(self._clock))
        self.calls.append(call)
        if params:
            self._acquire(f"run {unit.label}", params)
            call.params += params

    def reach_for(self, param: Any, name: str) -> None:
        """The running module reads a parameter of another."""
        if not self._users[param.ds_id] or param.ds_status is not AVAILABLE:
            self._acquire(f"read {name!r} in {self.calls[-1].unit.label}", [param])
            self.calls[-1].params.append(param)

    def end_forward(self) -> None:
        call = self.calls.pop()
        call.end = next(self._clock)
        if inside_autograd():
            # A checkpoint keeps a frozen weight itself rather than its data, and compares shapes when it is through.
            frozen = [param for param in call.params if not param.requires_grad or self._is_probing]
            self._hold(frozen)
            self._recomputed += frozen
        self._release(call.params)
        if not self.calls and not inside_autograd():
            self.pool.await_all()

    def begin_backward(self, call: Call) -> None:
        task = torch._C._current_graph_task_id()
        if task not in self._in_backward:
            if not self._in_backward:
                self.restore_residents()
            self._in_backward[task] = []
            after_this_backward(lambda: self._end_task(task))
        running = self._in_backward[task]
        if call in running:
            return
        self._recomputing = False
        while running and running[-1].start > call.end:  # see Note [Release in backward]
            self._release(running.pop().params)
        if not call.params:
            return
        self.before_gradients(sum(param.ds_numel for param in call.params if param.requires_grad))
        self._acquire(f"run the backward of {call.unit.label}", call.params)
        running.append(call)
        if torch.is_grad_enabled():  # create_graph: the new graph uses the weights where no hook will announce it
            self.pin(call.params)

    def pin(self, params: list[Any]) -> None:
        """Keep whole parameters so until the update, or the end of the probe: any backward till then may need them."""
        fresh = [param for param in params if param.ds_id not in self._pinned]
        self._pinned.update((param.ds_id, param) for param in fresh)
        self._hold(fresh)

    def _unpin_all(self) -> None:
        pinned, self._pinned = self._pinned, {}
        self._release(list(pinned.values()))

    def restore_residents(self) -> None:
        """Leaving a `GatheredParameters` block, or loading a checkpoint, partitions residents too."""
        if missing := self.pool.missing_residents():
            self._gather("gather the small parameters", missing)
            self.pool.await_arrival(missing)

    def release_all(self) -> None:
        """Partition everything but the residents."""
        for state in (self._users, self._in_backward, self._pinned, self._recomputed):
            state.clear()
        self.pool.await_all()
        for param in self.pool.params:
            if param.ds_status is AVAILABLE and param.ds_numel and not param.ds_persist:
                self.pool.evict(param)
        self.pool.live.clear()
        self.pool.live_numel = 0

    def forget(self) -> None:
        """After a failure, which ranks may have met at different points."""
        self.calls.clear()
        self.release_all()
        self._trace, self._other_trace = Trace(), Trace()
        self._mismatches = self._agreement.mismatches

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """For a probe: it gets a trace of its own, and what it gathers in `GatheredParameters` lasts until backward."""
        self._trace, self._other_trace = self._other_trace, self._trace
        pinned, self._pinned = self._pinned, {}
        partitions = [(param, param.partition) for param in self.pool.params]
        kept: list[Any] = []
        for param, partition in partitions:
            param.partition = self._partition_later(param, partition, kept)
        self._is_probing = True
        try:
            yield
        finally:
            self._is_probing = False
            for param, partition in partitions:
                param.partition = partition
            for task in list(self._in_backward):  # left by a backward that raised
                self._end_task(task)
            self._unpin_all()
            for param in kept:
                if not is_gathered_by_user(param):
                    param.partition()
            self._evict_unused()
            self._trace, self._other_trace = self._other_trace, self._trace
            self._pinned = pinned

    def _partition_later(self, owner: Any, partition: Callable[..., None], kept: list[Any]) -> Callable[..., None]:
        def partition_but_keep(param_list: list[Any] | None = None, *args: Any, **kwargs: Any) -> None:
            leaving = [(param, param.data) for param in param_list or [owner] if is_gathered_by_user(param)]
            partition(param_list, *args, **kwargs)
            for param, data in leaving:
                param.data, param.ds_status = data, AVAILABLE
                self.pin([param])
                kept.append(param)

        return partition_but_keep

    def _begin_pass(self) -> None:
        if self._mismatches != self._agreement.mismatches:
            self.forget()
        for task in list(self._in_backward):  # left by a backward that raised
            self._end_task(task)
        self._trace.restart()
        self.restore_residents()

    def _note_recomputation(self) -> None:
        if not self._recomputing:
            self._recomputing = True
            self._release_recomputed()

    def _release_recomputed(self) -> None:
        recomputed, self._recomputed = self._recomputed, []
        self._release(recomputed)

    def _end_task(self, task: int) -> None:
        for call in self._in_backward.pop(task, ()):
            self._release(call.params)
        if not self._in_backward:
            self._recomputing = False
            self._release_recomputed()
            self.pool.await_all()

    def _acquire(self, action: str, params: list[Any]) -> None:
        self._agreement.note(action, _ADVICE)  # see Note [Same path]
        was_on_track = self._trace.on_track
        self._trace.visit(Use(action, params))
        self._hold(params)
        if was_on_track and not self._trace.on_track:
            self._evict_unused()
        limits, pool = self._limits, self.pool
        wanted = itertools.chain(params, self._trace.to_prefetch(limits.prefetch, limits.live - pool.live_numel))
        if missing := {param.ds_id: param for param in wanted if pool.is_missing(param)}:
            self._gather(action, list(missing.values()))
        pool.await_arrival(params)

    def _gather(self, action: str, params: list[Any]) -> None:
        checksum = hash(tuple(param.ds_id - self.pool.params[0].ds_id for param in params)) % 10**8
        self._agreement.meet(f"{action} and gather {len(params)} parameters (checksum {checksum})")
        self.pool.request(params)

    def _hold(self, params: list[Any]) -> None:
        for param in params:
            self._users[param.ds_id] += 1

    def _release(self, params: list[Any]) -> None:
        users, limits = self._users, self._limits
        for param in params:
            users[param.ds_id] = max(users[param.ds_id] - 1, 0)
            within = limits.reuse_distance if self.pool.live_numel <= limits.live else 0
            if not users[param.ds_id] and not param.ds_persist and not self._trace.is_needed_soon(param, within):
                self.pool.evict(param)

    def _evict_unused(self) -> None:
        for param in list(self.pool.live.values()):
            if not self._users[param.ds_id]:
                self.pool.evict(param)
