"""Decides when ZeRO-3 parameters are whole on this rank: around their block's forward, and again around its backward.

Note [Release in backward]
Autograd runs, of the nodes that are ready, the one created last. So when backward reaches the output of a call,
every call that began after that one ended is through. This needs no hook on a module's inputs, which would never fire
for inputs that need no gradient.
"""

import collections
import contextlib
import functools
import itertools
import sys
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch

from .._torch import after_this_backward, graph_task, inside_autograd, without_subclass_functions
from ..comm.context import CommContext
from ..comm.ops import Kind, Op
from ..comm.schedule import Schedules
from ..gradients.window import Window
from ..patching import replaced
from .frozen import FrozenPartitions
from .gatherer import ParamGatherer
from .params import NOT_AVAILABLE, is_gathered_by_user
from .trace import Limits, Trace, Use
from .units import Call, Unit
from .wants import Need
from .zero_param import ZeroParam

_MOST_FORWARDS = 3  # before one backward, that are told apart


class Exposure:
    """Hears when the model's own code has the weights, and when the program's. It is of use under "gather_on_use"."""

    def take_charge(self) -> None: ...
    def begin_pass(self) -> None: ...
    def note_holders(self) -> None: ...
    def end_pass(self) -> None: ...


class Fetcher:
    """Owns the calls under way, and counts them as users. `window` gives the one that receives the gradients now."""

    def __init__(
        self,
        gatherer: ParamGatherer,
        frozen: FrozenPartitions,
        comm: CommContext,
        limits: Limits,
        window: Callable[[], Window],
    ) -> None:
        self.gatherer, self._rank_sync, self.limits = gatherer, comm.rank_sync, limits
        self._frozen, self._window = frozen, window
        self._schedules, self.exposure = Schedules(), Exposure()
        self._forwards = 0  # outermost calls with a graph, since the last backward
        self._unopened: Call | None = None  # the outermost call, until it needs the other ranks
        self.calls: list[Call] = []  # the forward passes under way, outermost first
        self._traces: dict[Hashable, Trace] = collections.defaultdict(Trace)
        self._trace, self._trace_began_with = Trace(), None  # type: Trace, Unit | None
        self._clock = itertools.count()
        self._in_backward: dict[int, list[Call]] = {}  # by autograd's graph task
        self._pinned: dict[ZeroParam, None] = {}
        self._recomputed: list[ZeroParam] = []
        self._recomputing = False  # since backward last reached a module
        self._kept_for_probe: list[Any] | None = None

    def begin_forward(self, unit: Unit, params: list[ZeroParam]) -> None:
        call = Call(
            unit, [], torch.is_grad_enabled(), next(self._clock), handling=None if self.calls else sys.exc_info()[1]
        )
        if inside_autograd():
            self._note_recomputation()
        elif not self.calls:
            self._tidy_up(unit)
            self._unopened = call
            self.exposure.begin_pass()
        self.calls.append(call)
        if params:
            self._use(call, (unit, "forward"), params)

    def reach_for(self, param: ZeroParam) -> None:
        """The running module reads a parameter that is not held for it."""
        self._use(self.calls[-1], param, [param])

    def keep_for(self, call: Call, params: list[ZeroParam]) -> None:
        """The call has come by these in another way, and its backward will need them too."""
        fresh = [each for each in params if each not in call.params]
        _hold(fresh)
        call.params += fresh

    def end_forward(self) -> None:
        call = self.calls.pop()
        call.end = next(self._clock)
        if is_recomputed := inside_autograd():
            # A checkpoint keeps a frozen weight itself rather than its data, and compares shapes when it is through.
            frozen = [each for each in call.params if not each.param.requires_grad or self._kept_for_probe is not None]
            _hold(frozen)
            self._recomputed += frozen
        self._release(call.params)
        handling, call.handling = call.handling, None
        if self.calls or is_recomputed:
            return
        was_opened, self._unopened = self._unopened is None, None
        if sys.exc_info()[1] is not handling:  # forward has raised, perhaps for lack of memory
            self._evict_unused()
            self._rank_sync.abandon_forward(expects_backward=call.has_graph)
        elif was_opened:
            self._rank_sync.end_forward(expects_backward=torch.is_grad_enabled())
        self.gatherer.await_all()
        self.exposure.end_pass()

    def begin_backward(self, call: Call) -> None:
        task = graph_task()
        if task not in self._in_backward:
            if not self._in_backward:
                self._begin_outermost_backward()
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
        if not running or not _are_held(call.params):
            params = call.params + call.unit.persistent
            with without_subclass_functions():
                trained = sum([each.numel for each in params if each.param.requires_grad])
            self._window().pace(trained)
        running.append(call)
        self._acquire((call.unit, "backward"), call.params)
        if torch.is_grad_enabled():  # create_graph: the new graph uses the weights where no hook will announce it
            self.pin(call.params)

    def pin(self, params: list[ZeroParam]) -> None:
        """Keep whole parameters so until the update, or the end of the probe: any backward till then may need them."""
        fresh = [each for each in params if each not in self._pinned]
        self._pinned.update(dict.fromkeys(fresh))
        _hold(fresh)

    def restore_persistent(self) -> None:
        """Leaving a `GatheredParameters` block, or loading a checkpoint, partitions persistent parameters too."""
        if missing := self.gatherer.missing_persistent():
            self.gatherer.fetch(missing, Need.PROGRAM)

    def release_all(self) -> None:
        """Partition everything but the persistent parameters."""
        for state in (self._in_backward, self._pinned, self._recomputed):
            state.clear()
        self._forwards, self._trace_began_with = 0, None
        self.gatherer.await_all()
        for each in self.gatherer.params:
            each.users = 0
        self.gatherer.evict(each for each in self.gatherer.params if not each.is_persistent)

    def forget(self) -> None:
        """After a failure, which ranks may have met at different points."""
        self.calls.clear()
        self.release_all()
        self._traces.clear()
        self.exposure.end_pass()

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """For a probe: it gets traces of its own, and what it gathers in `GatheredParameters` lasts until backward."""
        kept: list[Any] = []
        with replaced(self, _trace=Trace(), _trace_began_with=None, _forwards=0, _pinned={}, _kept_for_probe=kept):
            try:
                with contextlib.ExitStack() as undo:
                    for param in self.gatherer.of:
                        undo.enter_context(replaced(param, partition=self._partition_later(param, kept)))
                    yield
            finally:
                for task in list(self._in_backward):  # left by a backward that raised
                    self._end_task(task)
                self._release(list(self._pinned))
                for param in kept:
                    if not is_gathered_by_user(param):
                        param.partition()
                self._evict_unused()

    def _partition_later(self, owner: Any, kept: list[Any]) -> Callable[..., None]:
        partition, ours = owner.partition, self.gatherer.of

        def partition_but_keep(param_list: list[Any] | None = None, *args: Any, **kwargs: Any) -> None:
            leaving = [(ours[p], p.data) for p in param_list or [owner] if is_gathered_by_user(p) and p in ours]
            partition(param_list, *args, **kwargs)
            for each, data in leaving:
                each.install(data)
                self.pin([each])
                kept.append(each.param)

        return partition_but_keep

    def _tidy_up(self, unit: Unit) -> None:
        for task in list(self._in_backward):  # left by a backward that raised
            self._end_task(task)
        if unit.is_root:
            self.gatherer.evict(self._frozen.written())
            self.restore_persistent()

    def _open_pass(self, unit: Unit) -> None:
        """Not before the first use: a rank may run the model alone while the program has all of it gathered."""
        self._unopened, window, is_probe = None, self._window(), self._kept_for_probe is not None
        kind = unit, torch.is_grad_enabled(), self._forwards, is_probe
        if unit.is_root or self._trace_began_with in (None, unit):
            self._trace, self._trace_began_with = self._traces[kind], unit
            self._trace.restart()
        self._forwards = min(self._forwards + torch.is_grad_enabled(), _MOST_FORWARDS)
        if is_probe or window.hooks.watch_buckets():
            return self._rank_sync.end_pass()
        self._rank_sync.begin_forward(self._schedules, kind, window.backwards)

    def _begin_outermost_backward(self) -> None:
        self._forwards, self._trace_began_with = 0, None
        self.restore_persistent()
        self.exposure.begin_pass()
        if not self._window().phases.has_pass() and not self.calls and self._kept_for_probe is None:
            self._rank_sync.begin_backward(self._schedules, Op(Kind.BACKWARD), 0, reduces=False)  # `autograd.grad`

    def _end_backward(self, task: int) -> None:
        self._end_task(task)
        if not (self._in_backward or self.calls or self._window().phases.has_pass()):
            self._rank_sync.end_pass()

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
            if not self.calls:
                self._evict_unused()  # what was prefetched for a path that this pass did not take
                self.exposure.end_pass()

    def _use(self, call: Call, key: Hashable, params: list[ZeroParam]) -> None:
        call.params += params
        announce = functools.partial(self.begin_backward, call)
        self._acquire(key, params)
        for each in params:
            if each.users == 1 or each.announce_backward is None:
                each.announce_backward = announce

    def _acquire(self, key: Hashable, params: list[ZeroParam]) -> None:
        missing = [each.numel for each in params if each.param.ds_status is NOT_AVAILABLE and each.arrival is None]
        is_covered = not missing and (_are_held(params) or all(is_gathered_by_user(each.param) for each in params))
        _hold(params)
        self.exposure.note_holders()
        if is_covered:
            return
        if self._unopened is not None:
            self._open_pass(self._unopened.unit)
        trace, gatherer, limits = self._trace, self.gatherer, self.limits
        need = Need.DETOUR if trace.is_detour(key) else Need.BACKWARD if inside_autograd() else Need.FORWARD
        if trace.visit(Use(key, params)):
            self._release_unless_needed_soon([each for each in gatherer.live if not each.users])
        room = limits.live - gatherer.live_numel - sum(missing)
        if room < 0:
            self._make_room(-room)
        trains = inside_autograd() or any(call.has_graph for call in self.calls)
        gatherer.fetch(params, need, trace.to_prefetch(limits, room), trains)
        gatherer.transport.read_ahead(trace.upcoming)

    def _make_room(self, numel: int) -> None:
        """What has been whole the longest goes first: backward comes back to it last."""
        for each in [each for each in self.gatherer.live if not each.users and each.arrival is None]:
            self.gatherer.evict([each])
            if (numel := numel - each.numel) <= 0:
                return

    def _release(self, params: list[ZeroParam]) -> None:
        for each in params:
            each.users -= each.users > 0
        if unused := [each for each in params if not each.users and not each.is_persistent]:
            self._release_unless_needed_soon(unused)

    def _release_unless_needed_soon(self, params: list[ZeroParam]) -> None:
        within = self.limits.reuse_distance if self.gatherer.live_numel <= self.limits.live else 0
        if unneeded := self._trace.not_needed_soon(params, within):
            self.gatherer.evict(unneeded)

    def _evict_unused(self) -> None:
        self.gatherer.evict([each for each in self.gatherer.live if not each.users])


def _hold(params: list[ZeroParam]) -> None:
    for each in params:
        each.users += 1


def _are_held(params: list[ZeroParam]) -> bool:
    return all(each.users and each.is_whole for each in params)
