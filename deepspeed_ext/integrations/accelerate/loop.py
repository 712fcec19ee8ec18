"""Backward, clipping and the step, for the engines that one `Accelerator` has prepared."""

import contextlib
import math
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import accelerate
import torch

from ...errors import UnsupportedError, WindowError
from ...gradients.phase import Phase
from ...gradients.storage import InGrad
from ...log import announce
from ...runtime.parts import Training
from ...training.adapter import live_engines
from ...training.extra_passes import Origin
from ...zero3.params import full_shape

# What may come before a program's first `step()`. One that does not tell accelerate where its windows end may be
# summing its passes itself.
_MOST_WINDOWS, _MOST_PASSES = 4, 32
_NO_STEP = (
    "accelerator.backward() has run {} times, and optimizer.step() never, so nothing was trained. With deepspeed_ext, "
    "as without DeepSpeed, backward does not update. Add optimizer.step() after accelerator.backward(loss)."
)


def loop_of(accelerator: Any) -> "Loop | None":
    """It lives in accelerate's wrapper of the first engine, so that `free_memory()` ends it."""
    return getattr(getattr(accelerator, "deepspeed_engine_wrapped", None), "loop", None)


class Loop:
    """Owns the list of engines that train, and what the program has shown of its loop."""

    def __init__(self) -> None:
        self._engines: list[weakref.ref[Any]] = []
        self._state = accelerate.state.GradientState()
        self._depth = 0  # of `accumulate` blocks
        self._uses_blocks = self._has_stepped = False
        self.is_prepared_in_parts = False  # an optimizer has come after its model
        self._unused: list[bool] = []  # until the first step: has each pass with `sync_gradients` on ended a window?
        self._may_end_window = False  # a block has begun since the last pass, or that was in mid-window
        weakref.finalize(self, _announce_unused, self._unused)

    def add(self, engine: Any) -> None:
        """It takes the place of an earlier engine on the same model."""
        earlier = (each for each in self._live() if each.module is not engine.module)
        self._engines = [weakref.ref(each) for each in (*earlier, engine)]
        engine._training.direct_backward.leave_undivided()

    @contextlib.contextmanager
    def accumulating(self) -> Iterator[None]:
        self._uses_blocks = self._may_end_window = True
        self._depth += 1
        try:
            self._declare_boundary()  # for a `loss.backward()` of the program's own
            yield
            for engine in self._live() if self._depth == 1 and self._state.sync_gradients else ():
                engine._training.accumulation.end_block()
        finally:
            self._depth -= 1
            self._declare_origin()

    def backward(self, loss: torch.Tensor, **options: Any) -> None:
        engines = self._declare_boundary()
        reached = _reached(loss, engines) if len(engines) > 1 else []
        probing = (each for each in engines if Phase.PROBING in each._training.window.phases)
        if (driver := next(probing, None)) is None:
            self._check_steps(driver := (reached or engines)[0])
        self._declare_origin(Origin.SHARED if len(reached) > 1 else None)
        try:
            driver.backward(loss, **options)
        finally:
            self._declare_origin()

    def step(self, optimizer: Any) -> None:
        """`optimizer` is the one that `initialize` has returned."""
        self._note_step()
        for engine in self._declare_boundary():
            if engine.optimizer is optimizer:
                engine.step()

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> torch.Tensor:
        params = _listed(parameters)
        holders = self._holders(params)
        if float(norm_type) == 2 and len(holders) == 1 and _are_all_of(training := holders[0], params):
            norm = training.updater.clip_norm(float(max_norm))
        else:
            _before_clipping("clip_grad_norm_() of some parameters, or by another norm,", holders)
            means = {key: mean for each in holders for key, mean in _means_outside_optimizer(each, params).items()}
            grads = (means.get(id(param), param.grad) for param in params)
            total = torch.nn.utils.get_total_norm([grad for grad in grads if grad is not None], norm_type)
            torch.nn.utils.clip_grads_with_norm_(params, max_norm, total)
            norm = total.item()
        for each in holders:
            each.accumulation.has_overflowed = not math.isfinite(norm)
        if math.isnan(norm) and any(each.adapter.loss_scale() != 1 for each in holders):
            norm = math.inf  # programs clear gradients whose norm is NaN, and the loss scale would never fall
        return torch.full((), norm, device=accelerate.PartialState().device)

    def clip_grad_value_(self, parameters: Any, clip_value: float) -> None:
        params = _listed(parameters)
        _before_clipping("clip_grad_value_()", self._holders(params))
        if params := [param for param in params if param.grad is not None]:  # a step hook may have discarded them
            torch.nn.utils.clip_grad_value_(params, clip_value)

    def _live(self) -> list[Any]:
        live = live_engines()
        return [engine for ref in self._engines if (engine := ref()) is not None and engine._adapter in live]

    def _declare_boundary(self) -> list[Any]:
        if not (engines := self._live()):
            raise UnsupportedError(
                "The engines that this accelerator has prepared are destroyed. Call prepare() again."
            )
        for engine in engines:
            engine.set_gradient_accumulation_boundary(self._state.sync_gradients)
        self._declare_origin()
        return engines

    def _declare_origin(self, origin: Origin | None = None) -> None:
        """A pass between two blocks of one window is no micro-batch, whoever starts it."""
        is_aside = self._uses_blocks and not self._depth and not self._state.sync_gradients
        for engine in self._live():
            engine._training.accumulation.origin = Origin.FOREIGN if is_aside else origin

    def _holders(self, params: list[torch.Tensor]) -> list[Training]:
        """Those that have some of these gradients in `.grad`. A probe's own are not theirs."""
        trainings = (engine._training for engine in self._live())
        return [
            each
            for each in trainings
            if each.window.phases.owns_grad() and any(id(param) in each.window.layout_of for param in params)
        ]

    def _note_step(self) -> None:
        self._has_stepped = True
        self._unused.clear()

    def _check_steps(self, engine: Any) -> None:
        """A program that counts on `backward` to update must not train nothing in silence."""
        if self._has_stepped or any(each.micro_steps for each in self._live()):  # the program may step the engine
            return self._note_step()
        if not engine.module.training and not engine._training.window.is_open:  # evaluation, which clears its own
            return self._unused.clear()
        most_passes = max(_MOST_PASSES, 2 * engine.gradient_accumulation_steps())
        if (count := len(self._unused)) >= most_passes or sum(self._unused) >= _MOST_WINDOWS:
            self._unused.clear()
            raise WindowError(
                f"{_NO_STEP.format(count)} If these passes are to add up, set gradient_accumulation_steps and use "
                "accelerator.accumulate(). If they are not for training, call model.eval() first."
            )
        self._unused += [self._may_end_window] * self._state.sync_gradients
        self._may_end_window = not self._state.sync_gradients


def _before_clipping(call: str, holders: list[Training]) -> None:
    """For torch's own clipping of `.grad`."""
    for training in holders:
        if not training.settings.gather_on_use and training.stage.in_grad is not InGrad.ALL:
            raise UnsupportedError(f'{call} needs whole gradients in .grad. Remove "gather_on_use": false.')
        training.updater.note_clipped()


def _announce_unused(passes: list[bool]) -> None:
    if len(passes) > 1:
        announce(_NO_STEP.format(len(passes)))


def _listed(parameters: torch.Tensor | Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)


def _are_all_of(training: Training, params: list[torch.Tensor]) -> bool:
    """They have the engine's gradients, and no others."""
    ours, given = training.window.layout_of, {id(param): param for param in params}
    if any(key not in given and layout.param.requires_grad for key, layout in ours.items()):
        return False
    others = [param for key, param in given.items() if key not in ours and param.requires_grad]
    return all(param.grad is None and param not in training.adapter.param_names for param in others)


def _means_outside_optimizer(training: Training, params: list[torch.Tensor]) -> dict[int, torch.Tensor]:
    """On all ranks. Nothing reduces the gradient of a parameter that no optimizer has, but it counts in the norm."""
    stage, names, means = training.stage, training.adapter.param_names, {}
    left_out = [each for each in params if each.requires_grad and id(each) not in training.window.layout_of]
    if not (left_out := [param for param in left_out if param in names]):
        return {}
    everyones = training.window.comm.rank_sync.collect([param.grad is not None for param in left_out])
    for param, *is_used in zip(left_out, *everyones, strict=True):
        if any(is_used):
            means[id(param)] = mean = torch.zeros(full_shape(param), dtype=torch.float32, device=stage.adapter.device)
            if param.grad is not None:
                mean.add_(param.grad, alpha=1 / stage.divisor_of(param) / stage.loss_scale())
            stage.group_of(param).all_reduce(mean.view(-1))()
    return means


def _reached(loss: torch.Tensor, engines: list[Any]) -> list[Any]:
    """The engines to whose weights the loss's graph leads."""
    waiting: list[Any] = [loss.grad_fn]
    seen, leaves = {None}, set()
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
            leaves.add(id(getattr(node, "variable", None)))
    return [engine for engine in engines if not leaves.isdisjoint(engine._training.window.layout_of)]
