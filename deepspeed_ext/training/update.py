"""The update, from the last reduction to the new loss scale: hooks, the norm, clipping, NaN and the record."""

import contextlib
import math
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from .._torch import is_unwritten, profiled, watch_writes
from ..comm.group import CommGroup
from ..comm.ops import Kind, Op, Vote
from ..comm.rank_sync import RankSync
from ..errors import NonFiniteError
from ..gradients import phase
from ..gradients.grad_norm import GradNormResult, NonFinite, NormMeter, trace_nonfinite
from ..gradients.hooks import check_callable
from ..gradients.phase import Phase
from ..gradients.storage import InGrad
from ..gradients.window import Contents, Window
from ..log import announce, logger, nonfinite_places, rank_listing, warn
from ..monitor.recorder import Outcome, Recorder, Update
from ..optim.shard_step import Gradients
from ..optim.step_hooks import Hooks, run_hooks, step_hooks_of
from .accumulation import Accumulation, Status
from .adapter import EngineAdapter
from .direct_backward import DirectBackward
from .early_norm import EarlyNorm
from .join import Join
from .model_changes import ModelChanges
from .stage import Stage

Block = Callable[[], contextlib.AbstractContextManager[object]]
_LEAST_FACTOR = 1e-10  # reads divide by the factor, so a smaller one goes into the stores at once


class Updater:
    """Owns the step hooks, what the program's clipping has found, and where NaN appeared in the last update."""

    def __init__(
        self,
        adapter: EngineAdapter,
        stage: Stage,
        window: Window,
        accumulation: Accumulation,
        direct: DirectBackward,
        changes: ModelChanges,
        recorder: Recorder | None,
        join: Join,
    ) -> None:
        self._adapter, self._stage, self._window, self._accumulation = adapter, stage, window, accumulation
        self._direct, self._changes, self._recorder, self._join = direct, changes, recorder, join
        self._reduced = window.reducer.reduced
        self._model_parts: CommGroup | None = adapter.model_parallel_group()
        self._meter = NormMeter(window, self._model_parts)
        self.is_model_parallel: bool = self._model_parts is not None or adapter.has_experts()
        self.limit_is_default = not adapter.names_a_limit()  # then the program's own clipping takes its place
        self.step_hooks: OrderedDict[int, Callable[[Any], object]] = OrderedDict()
        self.nonfinite: list[NonFinite] = []
        self.around_update: Block = contextlib.nullcontext
        self._programs_limit = math.inf  # of its last call of `clip_norm`
        self._before_clipping: GradNormResult | None = None  # valid while the stores count as clipped
        self._has_run_hooks = self._was_applied = False
        self._has_clipped = self._clipped_last_time = False  # by the norm, in this update and in the one before
        window.closing = self._early_norm = EarlyNorm(window, self._meter, self._expects_clipping, self._is_recorded)
        self._begun = 0  # the update that the recorder has been told of
        self._discarded_norm = 0.0  # of a window that a step hook has discarded
        accumulation.before_discard = self._record_discarded
        join.follow_clipping = lambda: self.clip_norm(math.inf)

    @property
    def is_updating(self) -> bool:
        return Phase.UPDATING in self._window.phases

    def add_step_hook(self, hook: Callable[[Any], object]) -> RemovableHandle:
        check_callable(hook)
        handle = RemovableHandle(self.step_hooks)
        self.step_hooks[handle.id] = hook
        return handle

    def norm(self) -> GradNormResult:
        """Measured now, so all ranks must ask."""
        self._sync(Kind.CHECK_OVERFLOW)
        return self._meter.measure(detailed=False)

    # The program's own clipping

    def clip_norm(self, limit: float) -> float:
        """Clips the window's gradients by their global norm, on all ranks. Returns the norm from before."""
        self._accumulation.check_readable("clip_grad_norm_()")
        rank_sync, self._has_clipped = self._window.comm.rank_sync, True
        if (result := self._early_norm.take()) is not None:
            rank_sync.log(Op(Kind.CLIP))
            self._forget_stale_clipping()
        else:
            if Vote.MISSED_UPDATES in self._before_clipping_on_all_ranks():
                limit = min(rank_sync.collect(float(limit)))
            if not self._window.is_open:
                return self._discarded_norm
            result = self._meter.measure(self._is_recorded())
        norm = result.norm / self._stage.loss_scale()
        self._before_clipping, self._programs_limit = self._before_clipping or result, limit
        self._stage.set_norm(norm)
        self._clip(factor := _clipping_factor(norm, limit) if result.is_finite else 1.0)
        if factor < _LEAST_FACTOR:
            self._sync(Kind.CLIP)
            self._window.reducer.apply_factor()
        self._reduced.clipped_norm = result.norm * factor if result.is_finite else None
        for store in self._stores_in_grad():
            watch_writes(store)
        return norm

    def note_clipped(self) -> None:
        """On all ranks, before the program clips in another way."""
        self._accumulation.check_readable("clip_grad_norm_()")
        self._before_clipping_on_all_ranks()
        if self._window.is_open:
            self._clip(1.0)

    def _before_clipping_on_all_ranks(self) -> Vote:
        """Step hooks come before clipping, so those of a complete window run now."""
        is_complete = self._accumulation.status is Status.COMPLETE and Phase.STEP_HOOKS not in self._window.phases
        votes = Vote.HAS_STEP_HOOKS if self.step_hooks and is_complete else Vote.NONE
        votes = self._sync(Kind.CLIP, votes | Vote.MISSED_UPDATES if self._join.is_following else votes)
        self._forget_stale_clipping()
        if Vote.HAS_STEP_HOOKS in votes:
            self._run_step_hooks()
            self._accumulation.status = Status.COMPLETE  # the step counts as skipped if one has discarded
        return votes

    def _clip(self, factor: float) -> None:
        self._reduced.factor *= factor
        self._reduced.is_clipped = True
        self._reduced.clippings += 1
        self._window.view.note_clipping()

    def _expects_clipping(self) -> bool:
        is_complete = self._accumulation.status is Status.COMPLETE
        return is_complete and self._clipped_last_time and not self.step_hooks and not self.is_model_parallel

    def _norm_left_by_clipping(self) -> float | None:
        """None if the gradients may have changed since."""
        return self._reduced.clipped_norm if all(map(is_unwritten, self._stores_in_grad())) else None

    def _stores_in_grad(self) -> Iterable[torch.Tensor]:
        return self._reduced.for_reading().values() if self._stage.in_grad is InGrad.ALL else ()

    def _forget_stale_clipping(self) -> None:
        if not self._reduced.is_clipped and Phase.STEP_HOOKS not in self._window.phases:
            self._before_clipping, self._has_run_hooks = None, False

    # The update

    def take_step(self, lr_kwargs: dict[str, Any] | None) -> None:
        if self._adapter.is_wrapped:
            self._adapter.optimizer.step()  # which comes to `update`, through whatever has been wrapped around it
        else:
            self.update()
        self._adapter.count_update(self._was_applied, lr_kwargs)

    def before_own_step(self) -> None:
        """Where the optimizer steps the parameters itself, the program can call it past the engine."""
        engines = self._adapter, *self._adapter.optimizer_sharers()
        if not self._window.is_open or any(each.window and Phase.UPDATING in each.window.phases for each in engines):
            return
        if (limit := self._adapter.clipping_limit()) > 0 and not self.limit_is_default:
            self.clip_norm(limit)
        elif self._window.contents is Contents.UNREDUCED:
            self._accumulation.check_readable("step()")
            self._sync(Kind.REDUCE_ON_REQUEST)

    @profiled("update")
    def update(self) -> None:
        window, accumulation, sharded = self._window, self._accumulation, self._stage.sharded
        accumulation.require("step()", phase.UPDATE)
        self._direct.check_scaled("step()")
        hooks = step_hooks_of(sharded.tree.members.values()) if sharded else ([], [])
        votes, known_norm = self._agree_to_step(any(hooks))
        self._has_clipped, self._clipped_last_time = False, self._has_clipped
        self._forget_stale_clipping()
        if window.is_open:
            self._discarded_norm = 0.0
        if Vote.HAS_STEP_HOOKS in votes and self._run_step_hooks():
            votes |= Vote.NEEDS_NORM
        self._begin_record()
        self._was_applied, is_measured = False, False
        if window.is_open or not self._discarded_norm:
            self.nonfinite.clear()
        if window.is_open:
            needs_norm = Vote.NEEDS_NORM in votes or not self._reduced.is_clipped
            norm, is_measured = self._measure(None if needs_norm else known_norm), True
        elif accumulation.status is not Status.DISCARDED and not self._discarded_norm:
            cause = "zero_grad() dropped them" if accumulation.drops else "no backward has run since the last update"
            warn(f"step() found no gradients, because {cause}. The update is skipped.")
        try:
            if not is_measured:
                self._adapter.set_global_norm(self._discarded_norm)
            elif math.isfinite(norm):
                self._apply(norm, hooks if Vote.HAS_OPTIMIZER_HOOKS in votes else None)
            else:
                self._stage.set_norm(math.inf)
                self._stage.update_scale(has_overflow=True)
            if self._recorder is not None:
                self._recorder.finish()
        finally:
            self._discarded_norm, self._begun = 0.0, 0
            accumulation.end_update()

    def _agree_to_step(self, has_optimizer_hooks: bool) -> tuple[Vote, float | None]:
        self._changes.follow_optimizer()
        if self._stage.sharded is not None:
            self._stage.sharded.catch_up()
        self._window.take_back()  # which may edit the gradients
        votes = Vote.HAS_STEP_HOOKS if self.step_hooks else Vote.NONE
        votes |= Vote.HAS_OPTIMIZER_HOOKS if has_optimizer_hooks else Vote.NONE
        votes |= Vote.MISSED_UPDATES if self._join.has_missed_updates else Vote.NONE
        votes |= Vote.NEEDS_NORM if (norm := self._norm_left_by_clipping()) is None else Vote.NONE
        if Vote.MISSED_UPDATES in (votes := self._sync_with_changes(Kind.STEP, votes)):
            self._join.share_options()
        return votes, norm

    def _measure(self, norm: float | None) -> float:
        """Returns the norm of the gradients as they now are, loss-scaled. It is infinite if they cannot be applied."""
        step, is_recorded, before = self._adapter.updates() + 1, self._is_recorded(), self._before_clipping
        if norm is None:
            result = self._meter.measure(is_recorded)
            if not result.is_finite:
                self._report_nonfinite(step, result, is_recorded)
                return math.inf
            norm, before = result.norm, before or result
        assert before is not None
        self._stage.set_norm(before.norm / self._stage.loss_scale())
        if is_recorded:
            self._record(step, before, Outcome.AS_USUAL, is_applied=True)
        return norm

    @profiled("optimizer")
    def _apply(self, norm: float, hooks: tuple[Hooks, Hooks] | None) -> None:
        """`hooks` are the optimizer's, if any rank has some. They see the parameters and the clipped gradients."""
        window, reduced, scale = self._window, self._reduced, self._stage.loss_scale()
        limit = self._configs_limit()
        factor = _clipping_factor(norm / scale, limit) if limit > 0 else 1.0
        if hooks is not None:
            self._clip(factor)
            factor = 1.0
            with self._in_hooks():
                run_hooks(hooks[0])
            self._sync_with_changes(Kind.UPDATE)
            if not window.is_open:
                return
        used = self._accumulation.take_due()
        if self._stage.sharded is None:  # the optimizer takes the stores themselves from `.grad`
            window.view.retire()
        with window.phases.block(Phase.UPDATING):
            self._stage.step(Gradients(window.layouts, reduced.for_reading(), used, reduced.factor * factor / scale))
        self._was_applied = True
        try:
            if hooks is not None:
                with self._in_hooks():
                    run_hooks(hooks[1])
        finally:
            window.view.retire()  # while the scale is the one that the gradients have
            self._stage.update_scale(has_overflow=False)

    def _configs_limit(self) -> float:
        return 0.0 if self._reduced.is_clipped and self.limit_is_default else self._adapter.clipping_limit()

    def _sync(self, kind: Kind, votes: Vote = Vote.NONE) -> Vote:
        if self._accumulation.drops:
            self._window.comm.rank_sync.log(Op(Kind.DROP))
        return self._window.sync(Op(kind), votes)

    def _sync_with_changes(self, kind: Kind, votes: Vote = Vote.NONE) -> Vote:
        vote, findings = self._changes.vote()
        self._changes.settle(findings, votes := self._sync(kind, votes | vote))
        return votes

    @contextlib.contextmanager
    def _in_hooks(self) -> Iterator[None]:
        self._accumulation.status = Status.COMPLETE
        with self._window.phases.block(Phase.STEP_HOOKS):
            yield

    @profiled("step hooks")
    def _run_step_hooks(self) -> bool:
        """Once for each update. Returns whether they have run now."""
        if self._has_run_hooks or not self._window.is_open:
            return False
        self._begin_record()
        with self._in_hooks():
            for hook in list(self.step_hooks.values()):
                self._adapter.call_step_hook(hook)
        self._sync_with_changes(Kind.UPDATE)
        self._has_run_hooks = True
        return True

    # Records, and NaN

    def _is_recorded(self) -> bool:
        return self._recorder is not None and self._recorder.is_due(self._adapter.updates() + 1)

    def _begin_record(self) -> None:
        if self._recorder is not None and (step := self._adapter.updates() + 1) != self._begun:
            self._recorder.begin_update(step)
            self._begun = step

    def _record(self, step: int, result: GradNormResult, outcome: Outcome, is_applied: bool = False) -> None:
        """The record of an update that is applied is finished after it."""
        if self._recorder is None:
            return
        adapter, loss = self._adapter, self._accumulation.window_loss()
        limits = self._configs_limit(), self._programs_limit if self._before_clipping else 0.0
        clipping = min((limit for limit in limits if 0 < limit < math.inf), default=0.0)
        batch_size, rates = adapter.samples_per_backward(), adapter.rates()
        self._recorder.begin(Update(step, result, self.nonfinite, outcome, batch_size, loss, rates, clipping))
        if not is_applied:
            self._recorder.finish()

    def _record_discarded(self) -> None:
        """What a step hook throws away, such as a spike, is what the user will want to look at."""
        window, phases = self._window, self._window.phases
        is_intact = Phase.STEP_HOOKS in phases and not phases.has_pass() and window.contents is Contents.REDUCED
        if not all(window.comm.rank_sync.collect(is_intact)):
            return
        result = self._meter.measure(detailed=self._recorder is not None)
        self._discarded_norm = result.norm / window.storage.loss_scale() if result.is_finite else math.inf
        self._accumulation.has_overflowed = not result.is_finite
        self.nonfinite.clear()
        is_routine = not result.is_finite and self._is_routine(self._trace_nonfinite(result))
        self._record(self._adapter.updates() + 1, result, Outcome.OVERFLOW if is_routine else Outcome.DISCARDED)

    def _trace_nonfinite(self, result: GradNormResult) -> list[int]:
        """Returns the ranks on which a loss was not finite."""
        rank_syncs = [RankSync.of(group) for group in (self._window.comm.group, self._model_parts) if group]
        self.nonfinite += trace_nonfinite(self._window, result, rank_syncs)
        bad_losses = (
            [] if all(loss.isfinite() for loss in self._accumulation.losses) else [torch.distributed.get_rank()]
        )
        for rank_sync in rank_syncs:
            bad_losses = [rank for ranks in rank_sync.collect(bad_losses) for rank in ranks]
        return bad_losses

    def _is_routine(self, bad_losses: list[int]) -> bool:
        """A dynamic loss scale finds its level by overflowing."""
        lowest = self._adapter.lowest_loss_scale()
        return not bad_losses and lowest is not None and self._window.storage.loss_scale() > lowest

    def _report_nonfinite(self, step: int, result: GradNormResult, is_recorded: bool) -> None:
        is_routine = self._is_routine(bad_losses := self._trace_nonfinite(result))
        if is_recorded or not is_routine:
            self._record(step, result, Outcome.OVERFLOW if is_routine else Outcome.AS_USUAL)
        found = f"NaN or Inf in the gradients of update {step}"
        found += f", first in {nonfinite_places(self.nonfinite)}." if self.nonfinite else ": their norm overflows."
        if bad_losses:
            found += f" The loss itself was not finite on {rank_listing(bad_losses)}, so look in the forward pass."
        if is_routine:
            logger.debug("deepspeed_ext: %s The loss scale is too high.", found)
        elif self._stage.settings.on_nonfinite == "raise":
            raise NonFiniteError(f"{found} The weights are unchanged; engine.grads.discard() lets training go on.")
        else:
            announce(f"{found} The update is skipped.")


def _clipping_factor(norm: float, limit: float) -> float:
    return min(limit / (norm + 1e-6), 1.0)
