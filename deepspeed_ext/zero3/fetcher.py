"""Decides when ZeRO-3 parameters are whole: around their module's forward, and again around its backward.

Note [Same path]
A gather needs every rank, so ranks must run the modules that have something to gather in the same order. Each such
use goes into the log that the ranks compare before they gather. All that is decided here depends only on that log, so
ranks with equal logs gather and release alike.

Note [Release in backward]
Autograd runs, of the nodes that are ready, the one created last. So when backward reaches the output of a call,
every call that began after that one ended is through. This needs no hook on a module's inputs, which would never fire
for inputs that need no gradient.
"""

import contextlib
import itertools
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._torch import after_this_backward, graph_task, inside_autograd
from ..comm.context import CommContext
from ..comm.ops import Agreed, Kind, Op, Vote
from ..comm.schedule import Launcher, Schedules
from ..errors import RankMismatchError
from ..gradients.window import Window
from ..patching import replaced
from ..reduction.bucket import Bucket
from ..reduction.reducer import set_bits
from .frozen import FrozenPartitions
from .gatherer import ParamGatherer
from .params import AVAILABLE, is_gathered_by_user
from .trace import Limits, Trace, Use
from .units import Call, Unit


class Fetcher:
    """Owns the count of each parameter's users. `window` gives the one that receives the gradients now."""

    def __init__(
        self,
        gatherer: ParamGatherer,
        frozen: FrozenPartitions,
        comm: CommContext,
        limits: Limits,
        window: Callable[[], Window],
    ) -> None:
        self.gatherer, self._rank_sync, self._limits = gatherer, comm.rank_sync, limits
        self._frozen, self._window = frozen, window
        self._schedules = Schedules()
        self._forwards = 0  # of the model, since its last backward
        self._unopened: Call | None = None  # the model's call, until it needs the other ranks
        self.calls: list[Call] = []  # the forward passes under way, outermost first
        self._trace, self._other_trace = Trace(), Trace()  # training's and the probes'
        self._clock = itertools.count()
        self._users: Counter[int] = Counter()
        self._in_backward: dict[int, list[Call]] = {}  # by autograd's graph task
        self._pinned: dict[int, Any] = {}
        self._recomputed: list[Any] = []
        self._recomputing = False  # since backward last reached a module
        self._kept_for_probe: list[Any] | None = None
        self._mismatches = self._rank_sync.mismatches

    def begin_forward(self, unit: Unit, params: list[Any]) -> None:
        call = Call(unit, [], next(self._clock), handling=None if self.calls else sys.exc_info()[1])
        if inside_autograd():
            self._note_recomputation()
        elif unit.is_root and not self.calls:
            self._tidy_up()
            self._unopened = call
        self.calls.append(call)
        if params:
            self._acquire(unit.forward, params)
            call.params += params

    def reach_for(self, param: Any, name: str) -> None:
        """The running module reads a parameter of another."""
        if not self._users[param.ds_id] or param.ds_status is not AVAILABLE:
            self._acquire(Op(Kind.READ_PARAM, name, self.calls[-1].unit.label), [param])
            self.calls[-1].params.append(param)

    def keep_for(self, call: Call, params: list[Any]) -> None:
        """The call has come by these in another way, and its backward will need them too."""
        fresh = [param for param in params if all(param is not known for known in call.params)]
        self._hold(fresh)
        call.params += fresh

    def end_forward(self) -> None:
        call = self.calls.pop()
        call.end = next(self._clock)
        if inside_autograd():
            # A checkpoint keeps a frozen weight itself rather than its data, and compares shapes when it is through.
            frozen = [param for param in call.params if not param.requires_grad or self._kept_for_probe is not None]
            self._hold(frozen)
            self._recomputed += frozen
        self._release(call.params)
        if not self.calls and not inside_autograd():
            self._unopened = None
            self.gatherer.await_all()
            if sys.exc_info()[1] is call.handling:  # otherwise forward has raised, perhaps for lack of memory
                self._rank_sync.end_segment()
        call.handling = None

    def begin_backward(self, call: Call) -> None:
        task = graph_task()
        if task not in self._in_backward:
            if not self._in_backward:
                self._forwards = 0
                self.restore_persistent()
            self._in_backward[task] = []
            after_this_backward(lambda: self._end_backward(task))
        running = self._in_backward[task]
        if call in running:
            return
        self._recomputing = False
        while running and running[-1].start > call.end:  # see Note [Release in backward]
            self._release(running.pop().params)
        if not call.params:
            return
        self._window().pace(sum(param.ds_numel for param in call.params if param.requires_grad))
        self._acquire(call.unit.backward, call.params)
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

    def restore_persistent(self) -> None:
        """Leaving a `GatheredParameters` block, or loading a checkpoint, partitions persistent parameters too."""
        if missing := self.gatherer.missing_persistent():
            self._rank_sync.check(self._gather_op(missing))
            self.gatherer.request(missing)
            self.gatherer.await_arrival(missing)

    def release_all(self) -> None:
        """Partition everything but the persistent parameters."""
        for state in (self._users, self._in_backward, self._pinned, self._recomputed):
            state.clear()
        self.gatherer.await_all()
        for param in self.gatherer.params:
            if param.ds_status is AVAILABLE and param.ds_numel and not param.ds_persist:
                self.gatherer.evict(param)
        self.gatherer.live.clear()
        self.gatherer.live_numel = 0

    def forget(self) -> None:
        """After a failure, which ranks may have met at different points."""
        self.calls.clear()
        self.release_all()
        self._trace, self._other_trace = Trace(), Trace()
        self._mismatches = self._rank_sync.mismatches

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """For a probe: it gets a trace of its own, and what it gathers in `GatheredParameters` lasts until backward."""
        self._trace, self._other_trace = self._other_trace, self._trace
        pinned, self._pinned = self._pinned, {}
        kept = self._kept_for_probe = []
        try:
            with contextlib.ExitStack() as undo:
                for param in self.gatherer.params:
                    undo.enter_context(replaced(param, partition=self._partition_later(param, param.partition, kept)))
                yield
        finally:
            self._kept_for_probe = None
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

    def _tidy_up(self) -> None:
        if self._mismatches != self._rank_sync.mismatches:
            self.forget()
        for task in list(self._in_backward):  # left by a backward that raised
            self._end_task(task)
        if written := self._frozen.written():
            self._refresh_frozen(written)
        self.restore_persistent()

    def _refresh_frozen(self, written: int) -> None:
        params = self._frozen.params
        if any(params[i].ds_status is AVAILABLE and not is_gathered_by_user(params[i]) for i in set_bits(written)):
            with contextlib.suppress(RankMismatchError):  # only some ranks have touched a partition, so they read it
                agreed = self._rank_sync.check(Op(Kind.REFRESH), Vote.RAISES_ALONE, written, len(params))
                self.gatherer.refresh([params[i] for i in set_bits(agreed.members)])

    def _open_pass(self) -> None:
        """Not before the first use: a rank may run the model alone while the program has all of it gathered."""
        self._unopened, window = None, self._window()
        self._trace.restart()
        if self._kept_for_probe is not None or window.hooks.watch_buckets():
            return self._rank_sync.end_pass()
        self._rank_sync.begin_pass(self._schedules, (torch.is_grad_enabled(), self._forwards), window.backwards)
        self._forwards = min(self._forwards + 1, 3)

    def _end_backward(self, task: int) -> None:
        self._end_task(task)
        if not (self._in_backward or self.calls or self._window().phases.has_pass()):  # as after `autograd.grad`
            self._rank_sync.end_segment()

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
            self.gatherer.await_all()

    def _acquire(self, op: Op, params: list[Any]) -> None:
        self._hold(params)
        if all(map(is_gathered_by_user, params)):
            return
        if self._unopened is not None:
            self._open_pass()
        self._rank_sync.log(op)  # see Note [Same path]
        was_on_track = self._trace.on_track
        self._trace.visit(Use(op, params))
        if was_on_track and not self._trace.on_track:
            self._evict_unused()
        limits, gatherer = self._limits, self.gatherer
        wanted = itertools.chain(params, self._trace.to_prefetch(limits, limits.live - gatherer.live_numel))
        if missing := {param.ds_id: param for param in wanted if gatherer.is_missing(param)}:
            self._gather(list(missing.values()))
        gatherer.read_ahead(self._trace.upcoming())
        gatherer.await_arrival(params)

    def _gather(self, params: list[Any]) -> None:
        gatherer, op = self.gatherer, self._gather_op(params)

        if gatherer.gathers_in_buckets(params):
            launcher = Launcher(lambda agreed: gatherer.plan(params), gatherer.start, self._stand_in)
            self._rank_sync.run(op, self, launcher, Agreed(Vote.MID_PASS))
        else:
            self._rank_sync.check(op)
            gatherer.request(params)

    def _stand_in(self, bucket: Bucket) -> None:
        if not inside_autograd() and not self.calls:
            self._evict_unused()  # after an exception, memory may be short
        self.gatherer.stand_in(bucket)

    def _gather_op(self, params: list[Any]) -> Op:
        first = self.gatherer.params[0].ds_id
        return Op(Kind.GATHER, len(params), hash(tuple(param.ds_id - first for param in params)) % 10**8)

    def _hold(self, params: list[Any]) -> None:
        for param in params:
            self._users[param.ds_id] += 1

    def _release(self, params: list[Any]) -> None:
        users, limits = self._users, self._limits
        for param in params:
            users[param.ds_id] = max(users[param.ds_id] - 1, 0)
            within = limits.reuse_distance if self.gatherer.live_numel <= limits.live else 0
            if not users[param.ds_id] and not param.ds_persist and not self._trace.is_needed_soon(param, within):
                self.gatherer.evict(param)

    def _evict_unused(self) -> None:
        for param in list(self.gatherer.live.values()):
            if not self._users[param.ds_id]:
                self.gatherer.evict(param)
