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

from .._torch import after_this_backward, graph_task, inside_autograd
from ..comm.context import CommContext
from ..comm.ops import Kind, Op
from ..comm.schedule import Schedules
from ..gradients.window import Window
from ..lazy import end_loans
from ..patching import replaced
from .gatherer import ParamGatherer
from .lazy_weight import check_assignments
from .params import is_gathered_by_user
from .persistent import PersistentWeights
from .program_reads import ProgramReads
from .trace import Limits, Trace, Use
from .units import Call, Unit
from .wants import Need
from .weight import CACHED, PARTITIONED, WHOLE, emptied
from .zero_param import ZeroParam

_MOST_FORWARDS = 3  # before one backward, that are told apart


class Fetcher:
    """Owns the calls under way, and counts them as users. `window` gives the one that receives the gradients now."""

    def __init__(
        self,
        gatherer: ParamGatherer,
        persistent: PersistentWeights,
        comm: CommContext,
        limits: Limits,
        window: Callable[[], Window],
    ) -> None:
        self.gatherer, self._rank_sync, self.limits = gatherer, comm.rank_sync, limits
        self.persistent, self._window, self._schedules = persistent, window, Schedules()
        self.reads = ProgramReads(gatherer, lambda: bool(self.calls) or inside_autograd())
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
        self._is_probing = False

    def take_charge(self, names: dict[Any, str], is_lazy: bool) -> None:
        """Of the model's weights, on all ranks."""
        self.release_all()
        for each in self.gatherer.params:
            weight = each.weight
            weight.access.name, weight.access.engines_provider = names[each.param], self.reads
            weight.make_lazy() if is_lazy else weight.make_empty()
        self.persistent.restore()

    def give_up(self) -> None:
        for each in self.gatherer.params:
            if (access := each.weight.access).engines_provider is self.reads:
                access.engines_provider = None
                each.weight.free() if each.weight.state is CACHED else None

    def begin_forward(self, unit: Unit, params: list[ZeroParam]) -> None:
        call = Call(
            unit, [], torch.is_grad_enabled(), next(self._clock), handling=None if self.calls else sys.exc_info()[1]
        )
        if inside_autograd():
            self._note_recomputation()
        elif not self.calls:
            self._tidy_up(unit)
            self._unopened = call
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
            frozen = [each for each in call.params if not each.param.requires_grad or self._is_probing]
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
        self._cover_all()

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
            self._window().pace(sum([each.numel for each in params if each.param.requires_grad]))
        running.append(call)
        self._acquire((call.unit, "backward"), call.params)
        if torch.is_grad_enabled():  # create_graph: the new graph uses the weights where no hook will announce it
            self.pin(call.params)

    def pin(self, params: list[ZeroParam]) -> None:
        """Keep whole parameters so until the update, or the end of the probe: any backward till then may need them."""
        fresh = [each for each in params if each not in self._pinned]
        self._pinned.update(dict.fromkeys(fresh))
        _hold(fresh)

    def release_all(self) -> None:
        """Partition everything but the persistent parameters."""
        for state in (self._in_backward, self._pinned, self._recomputed):
            state.clear()
        self._forwards, self._trace_began_with = 0, None
        self.gatherer.await_all()
        for each in self.gatherer.params:
            each.users = 0
        self.gatherer.evict(each for each in self.gatherer.params if not each.is_persistent)

    def keep_writes(self) -> None:
        """Brings the partitions up to date with all that the program has written."""
        self._take_from_program()
        self.persistent.keep_writes()

    def note_stored(self, param: Any, is_whole_too: bool) -> None:
        """A partition has been written to, and with `is_whole_too` all of the parameter, if that is whole."""
        if (each := self.gatherer.of[param]).weight.state is CACHED:
            self.gatherer.evict([each])
        elif is_whole_too:
            self.persistent.mark_alike([each])

    @contextlib.contextmanager
    def updating(self) -> Iterator[None]:
        """Around the optimizer's step, which changes the partitions."""
        self.keep_writes()
        self.release_all()
        try:
            yield
        finally:
            self.persistent.mark_alike()
        self.persistent.restore()

    @contextlib.contextmanager
    def emptied(self) -> Iterator[None]:
        """For DeepSpeed's checkpoints, which hold partitioned weights as empty tensors."""
        self.keep_writes()
        with emptied(self.gatherer.of):
            yield
        self.persistent.restore()

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """For a probe, which gets traces of its own."""
        with replaced(self, _trace=Trace(), _trace_began_with=None, _forwards=0, _pinned={}, _is_probing=True):
            try:
                yield
            finally:
                for task in list(self._in_backward):  # left by a backward that raised
                    self._end_task(task)
                self._release(list(self._pinned))
                self._evict_unused()

    def forget(self) -> None:
        """After a failure, which ranks may have met at different points."""
        self.calls.clear()
        self.release_all()
        self._traces.clear()
        self._cover_all()

    def _tidy_up(self, unit: Unit) -> None:
        for task in list(self._in_backward):  # left by a backward that raised
            self._end_task(task)
        self._take_from_program()
        if unit.is_root:
            self.persistent.restore()

    def _take_from_program(self) -> None:
        end_loans()
        check_assignments()
        self.reads.drop_recent()

    def _cover_all(self) -> None:
        """The program's own code follows. Which weights this rank still has must make no difference to it."""
        for each in self.gatherer.live:
            if each.weight.state is WHOLE and not is_gathered_by_user(each.param):
                each.weight.cover()

    def _open_pass(self, unit: Unit) -> None:
        """Not before the first use: a rank may run the model alone while the program has all of it gathered."""
        self._unopened, window, is_probe = None, self._window(), self._is_probing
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
        self._take_from_program()
        self.persistent.restore()
        for each in self._pinned:  # nothing will announce their use
            if each.weight.state is CACHED:
                each.weight.uncover()
        if not self._window().phases.has_pass() and not self.calls and not self._is_probing:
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
                self._cover_all()

    def _use(self, call: Call, key: Hashable, params: list[ZeroParam]) -> None:
        call.params += params
        announce = functools.partial(self.begin_backward, call)
        self._acquire(key, params)
        for each in params:
            if each.users == 1 or each.announce_backward is None:
                each.announce_backward = announce

    def _acquire(self, key: Hashable, params: list[ZeroParam]) -> None:
        missing = [each.numel for each in params if each.weight.state is PARTITIONED and each.arrival is None]
        is_covered = not missing and (_are_held(params) or all(is_gathered_by_user(each.param) for each in params))
        _hold(params)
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
            for each in unused:  # before the next gather, which other ranks may ask for
                if each.weight.state is WHOLE:
                    each.weight.keep_writes()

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
