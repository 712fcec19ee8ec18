"""What surrounds the optimizer's step: the last reduction, step hooks, the norm, NaN and the monitor's record."""

import contextlib
import math
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from .._torch import multiply_each
from ..comm.group import CommGroup
from ..comm.ops import Kind, Op, Vote
from ..comm.rank_sync import RankSync
from ..errors import NonFiniteError
from ..gradients import phase
from ..gradients.grad_norm import GradNormResult, NonFinite, measure_norm, trace_nonfinite
from ..gradients.hooks import check_callable
from ..gradients.phase import Phase
from ..gradients.storage import InGrad
from ..gradients.window import Contents, Window
from ..log import announce, logger, nonfinite_places, rank_listing, warn
from ..monitor.recorder import Outcome, Recorder, Update
from .accumulation import Accumulation, Status
from .adapter import EngineAdapter
from .direct_backward import DirectBackward
from .join import Join
from .model_changes import ModelChanges


def _clipping_factor(norm: float, limit: float) -> float:
    return min(limit / (norm + 1e-6), 1.0)


class Updater:
    """Owns the step hooks, the norm of the update under way, and where NaN appeared in the last one."""

    def __init__(
        self,
        adapter: EngineAdapter,
        window: Window,
        accumulation: Accumulation,
        direct: DirectBackward,
        changes: ModelChanges,
        recorder: Recorder | None,
        join: Join,
        on_nonfinite: str,
    ) -> None:
        self._adapter, self._window, self._accumulation, self._direct = adapter, window, accumulation, direct
        self._changes, self._recorder, self._on_nonfinite = changes, recorder, on_nonfinite
        self._join = join
        self._model_parts: CommGroup | None = adapter.model_parallel_group()
        self.is_model_parallel: bool = self._model_parts is not None or adapter.has_experts()
        self.step_hooks: OrderedDict[int, Callable[[Any], object]] = OrderedDict()
        self.nonfinite: list[NonFinite] = []
        self.check_optimizer: Callable[[], None] = lambda: None  # may refuse the update
        self.around_update: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
        self._norm: GradNormResult | None = None
        self._discarded_norm = 0.0
        self._before_clipping: GradNormResult | None = None  # by the program
        accumulation.before_discard = self._record_discarded

    @property
    def is_updating(self) -> bool:
        return Phase.UPDATING in self._window.phases

    def add_step_hook(self, hook: Callable[[Any], object]) -> RemovableHandle:
        check_callable(hook)
        handle = RemovableHandle(self.step_hooks)
        self.step_hooks[handle.id] = hook
        return handle

    def norm(self) -> GradNormResult:
        """Outside an update it is measured now, so all ranks must ask."""
        if self._norm is not None:
            return self._norm
        self._sync(Kind.CHECK_OVERFLOW)
        return measure_norm(self._window, self._model_parts, detailed=False)

    def clip_norm(self, limit: float) -> float:
        """Clips the window's gradients by their global norm, on all ranks. Returns the norm from before."""
        window = self._window
        self._accumulation.check_readable("clip_grad_norm_()")
        self._sync(Kind.CHECK_OVERFLOW)
        if not window.is_open:
            return 0.0
        result = self._before_clipping = measure_norm(window, self._model_parts, self._is_recorded())
        norm = result.norm / window.storage.loss_scale()
        window.reducer.reduced.clip(_clipping_factor(norm, limit) if result.is_finite else 1.0)
        if window.storage.in_grad is InGrad.ALL:  # where the program holds the stores themselves
            window.reducer.reduced.hand_out()
        return norm

    def _is_recorded(self) -> bool:
        return self._recorder is not None and self._recorder.is_due(self._adapter.updates() + 1)

    def take_step(self, lr_kwargs: dict[str, Any] | None) -> None:
        with self.updating() as has_gradients:
            if has_gradients and (self._adapter.can_skip_update() or self.norm().is_finite):
                self._adapter.update(lr_kwargs)
            else:
                self._adapter.skip_update(lr_kwargs, math.inf if has_gradients else self._discarded_norm)

    @contextlib.contextmanager
    def updating(self) -> Iterator[bool]:
        """Around the optimizer's step. Yields whether there are gradients, which are then reduced and measured."""
        window, accumulation = self._window, self._accumulation
        accumulation.require("step()", phase.UPDATE)
        self._direct.check_scaled("step()")
        self.check_optimizer()
        votes = Vote.HAS_STEP_HOOKS if self.step_hooks else Vote.NONE
        votes = self._sync_with_changes(
            Kind.STEP, votes | Vote.MISSED_UPDATES if self._join.has_missed_updates else votes
        )
        if Vote.MISSED_UPDATES in votes:
            self._join.share_options()
        self._discarded_norm = 0.0
        if self._recorder is not None:
            self._recorder.begin_update(self._adapter.updates() + 1)
        if Vote.HAS_STEP_HOOKS in votes and window.is_open:
            self._run_step_hooks()
        if window.is_open or not self._discarded_norm:
            self.nonfinite.clear()
        window.view.retire()
        if window.is_open:
            self._norm = self._measure()
            window.storage.before_update()
        elif accumulation.status is not Status.DISCARDED:
            cause = "zero_grad() dropped them" if accumulation.drops else "no backward has run since the last update"
            warn(f"step() found no gradients, because {cause}. The update is skipped.")
        try:
            with window.phases.block(Phase.UPDATING), self._changes.holding_frozen(), self.around_update():
                yield window.is_open
            if self._recorder is not None:
                self._recorder.finish()
        finally:
            self._norm = None
            accumulation.end_update()

    def clip(self, limit: float) -> float:
        """Clips on stage 0 in fp32, where no wrapper of DeepSpeed's does it, and returns the norm from before."""
        result = self.norm()
        self._adapter.set_global_norm(norm := result.norm / self._window.storage.loss_scale())
        if (factor := limit / (norm + 1e-6)) < 1:
            multiply_each([each.param.grad for each in result.layouts if each.param.grad is not None], factor)
        return norm

    def _sync(self, kind: Kind, votes: Vote = Vote.NONE) -> Vote:
        if self._accumulation.drops:
            self._window.comm.rank_sync.log(Op(Kind.DROP))
        return self._window.sync(Op(kind), votes)

    def _sync_with_changes(self, kind: Kind, votes: Vote = Vote.NONE) -> Vote:
        vote, findings = self._changes.vote()
        self._changes.settle(findings, votes := self._sync(kind, votes | vote))
        return votes

    def _run_step_hooks(self) -> None:
        self._accumulation.status = Status.COMPLETE
        with self._window.phases.block(Phase.STEP_HOOKS):
            for hook in list(self.step_hooks.values()):
                self._adapter.call_step_hook(hook)
        self._sync_with_changes(Kind.UPDATE)

    def _measure(self) -> GradNormResult:
        step = self._adapter.updates() + 1
        is_recorded = self._is_recorded()
        if self._window.reducer.reduced.is_clipped:
            self._window.reducer.reduced.hand_out()
        result = measure_norm(self._window, self._model_parts, detailed=is_recorded)
        if not result.is_finite:
            self._report_nonfinite(step, result, is_recorded)
        elif is_recorded:
            self._record(step, result, Outcome.AS_USUAL, is_applied=True)
        return result

    def _record(self, step: int, result: GradNormResult, outcome: Outcome, is_applied: bool = False) -> None:
        """The record of an update that is applied is finished after it."""
        if self._recorder is None:
            return
        adapter, loss = self._adapter, self._accumulation.window_loss()
        self._recorder.begin(
            Update(step, result, self.nonfinite, outcome, adapter.samples_per_backward(), loss, adapter.rates())
        )
        if not is_applied:
            self._recorder.finish()

    def _record_discarded(self) -> None:
        """What a step hook throws away, such as a spike, is what the user will want to look at."""
        window, phases = self._window, self._window.phases
        is_intact = Phase.STEP_HOOKS in phases and not phases.has_pass() and window.contents is Contents.REDUCED
        if not all(window.comm.rank_sync.collect(is_intact)):
            return
        result = measure_norm(window, self._model_parts, detailed=self._recorder is not None)
        self._discarded_norm = result.norm / window.storage.loss_scale() if result.is_finite else math.inf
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
        elif self._on_nonfinite == "raise":
            raise NonFiniteError(f"{found} The weights are unchanged; engine.grads.discard() lets training go on.")
        else:
            announce(f"{found} The update is skipped.")
