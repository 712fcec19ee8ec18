"""Decides when ZeRO-3 parameters are whole on this rank: around their block's forward, and again around its backward.

Note [Release in backward]
Autograd runs, of the nodes that are ready, the one created last. So when backward reaches the output of a call,
every call that began after that one ended is through. This needs no hook on a module's inputs, which would never fire
for inputs that need no gradient.
"""

import collections
import contextlib
import itertools
import sys
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch

from .._torch import after_this_backward, graph_task, inside_autograd, next_node_number
from ..comm.context import CommContext
from ..comm.ops import Kind, Op, Vote
from ..comm.schedule import Schedules
from ..gradients.window import Window
from ..lazy import end_loans
from ..patching import replaced
from .gatherer import ParamGatherer
from .lazy_weight import check_assignments
from .params import is_gathered_by_user
from .persistent import PersistentWeights
from .program_reads import ProgramReads
from .saved_views import SavedViews
from .trace import Limits, Trace, Use
from .units import Call, Unit
from .wants import Need
from .weight import CACHED, WHOLE, emptied
from .zero_param import ZeroParam, mask_of

_MOST_FORWARDS = 3  # before one backward, that are told apart


class Fetcher:
    """Owns the calls under way, and what they hold. `window` gives the one that receives the gradients now."""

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
        most_kept = min(limits.live, limits.reuse_distance)
        self.reads = ProgramReads(gatherer, lambda: bool(self.calls) or inside_autograd(), most_kept)
        self._forwards = 0  # outermost calls with a graph, since the last backward
        self._unopened: Call | None = None  # the outermost call, until it needs the other ranks
        self._holds, self._sets, self.calls = gatherer.holds, gatherer.sets, gatherer.holds.calls
        self._traces: dict[Hashable, Trace] = collections.defaultdict(Trace)
        self._trace, self._trace_began_with = Trace(), None  # type: Trace, Unit | None
        self._clock = itertools.count()
        self._in_backward: dict[int, list[Call]] = {}  # by autograd's graph task
        self._pinned = self._recomputed = 0
        self._trainable = 0  # when backward began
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

    def begin_forward(self, unit: Unit, mask: int) -> None:
        handling = None if self.calls else sys.exc_info()[1]
        call = Call(
            unit,
            torch.is_grad_enabled(),
            next(self._clock),
            next_node_number(),
            handling,
            self.begin_backward,
            SavedViews(),
        )
        if inside_autograd():
            self._note_recomputation()
        elif not self.calls:
            self._tidy_up(unit)
            self._unopened = call
        self.calls.append(call)
        if mask:
            call.mask = mask
            self._acquire((unit, "forward"), mask, 0)

    def reach_for(self, param: ZeroParam) -> None:
        """The running module reads a parameter that is not held for it."""
        before = (call := self.calls[-1]).mask
        call.mask |= param.bit
        self._acquire(param, param.bit, before)

    def keep_for(self, call: Call, mask: int) -> None:
        """The call has come by these in another way, and its backward will need them too."""
        self._holds.extend(call.mask, mask)
        call.mask |= mask

    def end_forward(self) -> None:
        call = self.calls.pop()
        call.end = next(self._clock)
        if is_recomputed := inside_autograd():
            # A checkpoint keeps a frozen weight itself rather than its data, and compares shapes when it is through.
            params = self._sets.of(call.mask).params
            frozen = mask_of(each for each in params if not each.param.requires_grad or self._is_probing)
            self._holds.extend(self._recomputed, frozen)
            self._recomputed |= frozen
        self._leave(call)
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
        if (running := self._in_backward.get(task)) is None:
            if not self._in_backward:
                self._begin_outermost_backward()
            running = self._in_backward[task] = []
            after_this_backward(lambda: self._end_backward(task))
        if call in running:
            return
        self._recomputing = False
        while running and running[-1].start > call.end:  # see Note [Release in backward]
            self._leave(running.pop())
        if not (mask := call.mask):
            return
        if not running or mask & ~self._holds.mask:
            self._window().pace(self._sets.of((mask | call.unit.persistent) & self._trainable).numel)
        running.append(call)
        creates_graph, saved = torch.is_grad_enabled(), call.saved
        views_do = not creates_graph and saved.are_all_users(self._sets.of(saved.mask).tensors, self._trainable)
        self._acquire((call.unit, "backward"), mask, 0, saved.mask if views_do else 0)
        saved.restore()
        if creates_graph:  # which uses the weights where no hook will announce it
            self.pin(mask)

    def pin(self, mask: int) -> None:
        """Keep whole parameters so until the update, or the end of the probe: any backward till then may need them."""
        self._holds.extend(self._pinned, mask)
        self._pinned |= mask

    def release_all(self) -> None:
        """Partition everything but the persistent parameters."""
        for call in itertools.chain(*self._in_backward.values()):
            call.saved.release()
        self._in_backward.clear()
        self._holds.clear()
        self._pinned = self._recomputed = self._forwards = 0
        self._trace_began_with = None
        self.gatherer.await_all()
        self.gatherer.evict(self.gatherer.fetched)

    def keep_writes(self) -> None:
        """Brings the partitions up to date with all that the program has written."""
        self._take_from_program()
        self.persistent.keep_writes()

    def note_stored(self, param: Any, is_whole_too: bool) -> None:
        """A partition has been written to, and with `is_whole_too` all of the parameter, if that is whole."""
        if (each := self.gatherer.of[param]).weight.state is CACHED:
            self.gatherer.evict(each.bit)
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
        with self.persistent.restored_in_place(), emptied(self.gatherer.of):
            yield

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """For a probe, which gets traces of its own."""
        with replaced(self, _trace=Trace(), _trace_began_with=None, _forwards=0, _pinned=0, _is_probing=True):
            try:
                yield
            finally:
                for task in list(self._in_backward):  # left by a backward that raised
                    self._end_task(task)
                self._release(self._pinned)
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
        for weight in self._sets.of(self.gatherer.live).weights:
            if weight.state is WHOLE and not is_gathered_by_user(weight.param):
                weight.cover()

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
        self._trainable = self.gatherer.trainable()
        self._take_from_program()
        self.persistent.restore()
        for weight in self._sets.of(self._pinned).weights:  # nothing will announce their use
            if weight.state is CACHED:
                weight.uncover()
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
        recomputed, self._recomputed = self._recomputed, 0
        self._release(recomputed)

    def _end_task(self, task: int) -> None:
        for call in self._in_backward.pop(task, ()):
            self._leave(call)
        if not self._in_backward:
            self._recomputing = False
            self._release_recomputed()
            self.gatherer.await_all()
            if not self.calls:
                self._evict_unused()  # what was prefetched for a path that this pass did not take
                self._cover_all()

    def _acquire(self, key: Hashable, mask: int, beside: int, covered: int = 0) -> None:
        """Makes the parameters whole, and holds them together with those that the holder has `beside` them."""
        gatherer, params, holds = self.gatherer, self._sets.of(mask), self._holds
        missing, was_held = mask & ~gatherer.live, not mask & ~holds.mask
        holds.extend(beside, mask) if beside else holds.add(mask)
        if not missing and (was_held or all(map(is_gathered_by_user, params.tensors))):
            return gatherer.bring(params, 0, 0, Need.PROGRAM, Vote.READS, covered)
        if self._unopened is not None:
            self._open_pass(self._unopened.unit)
        trace, limits, is_backward = self._trace, self.limits, inside_autograd()
        need = Need.BACKWARD if is_backward else Need.FORWARD
        if not trace.follow(key, mask):
            need = Need.DETOUR if trace.is_detour(key) else need
            if trace.visit(Use(key, params)):
                self._release_unless_needed_soon(gatherer.live & ~holds.mask)
        room = limits.live - gatherer.live_numel - self._sets.of(missing).numel
        if room < 0:
            self._make_room(-room)
        trains = is_backward or self.calls[0].has_graph or any(call.has_graph for call in self.calls)
        ahead = trace.to_prefetch(limits, room, gatherer.live | mask, self._sets)
        gatherer.bring(params, missing, ahead, need, Vote.NONE if trains else Vote.READS, covered)
        gatherer.transport.read_ahead(trace.upcoming)

    def _make_room(self, numel: int) -> None:
        """What has been whole the longest goes first: backward comes back to it last."""
        leaving = 0
        for each in self.gatherer.oldest_first():
            if not each.bit & self._holds.mask:
                leaving |= each.bit
                if (numel := numel - each.numel) <= 0:
                    break
        self.gatherer.evict(leaving)

    def _leave(self, call: Call) -> None:
        call.saved.release()
        self._release(call.mask)

    def _release(self, mask: int) -> None:
        self._holds.remove(mask)
        if (unused := mask & ~self._holds.mask) and (staying := self._release_unless_needed_soon(unused)):
            for weight in self._sets.of(staying).weights:  # before the next gather, which other ranks may ask for
                if weight.state is WHOLE:
                    weight.keep_writes()

    def _release_unless_needed_soon(self, mask: int) -> int:
        """Returns those that stay."""
        within = self.limits.reuse_distance if self.gatherer.live_numel <= self.limits.live else 0
        staying = mask & self._trace.needed_soon(within)
        if staying != mask:
            self.gatherer.evict(mask & ~staying)
        return staying

    def _evict_unused(self) -> None:
        self.gatherer.evict(self.gatherer.live & ~self._holds.mask)
