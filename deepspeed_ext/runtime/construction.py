"""Lets DeepSpeed's constructor take models and optimizers that it would fail on, and chooses the optimizer's layout."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from deepspeed.ops.adam import FusedAdam
from deepspeed.runtime.engine import DeepSpeedEngine

from .._torch import per_group_lists
from ..compat.releases import empty_parameters_frozen, is_optimized_parameter
from ..errors import ArgumentError
from ..optim.state_view import ParamState, StateView
from ..optim.tree import OptimizerTree
from ..patching import Patches, replaced, with_globals
from ..training.adapter import live_engines
from . import optimizer_factory
from .deferred_build import deferring_builds
from .layout_choice import Choice
from .postponed import postponing
from .stages.base import Links, WrappedStage
from .stock_path import feature_in_config, is_deepspeeds_muon, substitutes

_ONE_EACH = "Give each engine a new optimizer of its own, over the parameters of its model."

Configure = Callable[..., Any]  # one of DeepSpeed's methods


class OptimizerBuilder:
    """Owns what is learned of the optimizer while DeepSpeed wraps it. It lasts as long as the engine's constructor."""

    def __init__(self, engine: DeepSpeedEngine, asked_layout: str | None, optimizer: Any) -> None:
        self._engine, self._asked_layout = engine, asked_layout
        self.has_idle_groups = False  # with nothing to train, which DeepSpeed's own step fails on
        self._params: list[list[torch.Tensor]] = []  # of each group, before DeepSpeed has replaced them
        self._shown: list[int] = []  # the groups that DeepSpeed has seen
        self._choice: Choice | None = None
        self._earlier = _earlier_state(optimizer)
        self._postponed: list[Callable[[], object]] = []

    def configure(self, configure: Configure, optimizer: Any, model_parameters: Any) -> None:
        engine, groups = self._engine, list(getattr(optimizer, "param_groups", ()))
        if optimizer in substitutes and feature_in_config(engine):
            optimizer = engine.client_optimizer = substitutes.pop(optimizer)(optimizer)
        for entries in () if self._is_wrapped() else self._earlier:  # else they are cut anew, one at a time
            entries.update({key: value.clone() for key, value in entries.items() if torch.is_tensor(value)})
        if callable(optimizer) and not isinstance(optimizer, torch.optim.Optimizer):
            wants_whole: Any = lambda built: self._choose(built).wants_whole  # noqa: E731
            optimizer = functools.partial(optimizer_factory.build, optimizer, engine.module, wants_whole)
        with empty_parameters_frozen(engine.module), contextlib.ExitStack() as undo:
            if self._is_wrapped() and feature_in_config(engine) is None:
                undo.enter_context(self._for_our_update(is_from_config=optimizer is None))
            configure(optimizer, model_parameters)
        kept = set(map(id, engine.basic_optimizer.param_groups))
        if dropped := [position for position, group in enumerate(groups) if id(group) not in kept]:
            _forget_groups(engine.client_lr_scheduler, dropped, len(groups))

    def check(self, optimizer: Any) -> Any:
        engine, check = self._engine, DeepSpeedEngine._do_optimizer_sanity_check
        if self._is_wrapped() and not is_deepspeeds_muon(optimizer):
            self._choice = self._choose(optimizer)
            check = with_globals(check, is_zero_supported_optimizer=lambda _: True)  # whether it is right on slices
        return check(engine, optimizer)

    def wrap(self, configure: Configure, optimizer: Any, is_flat: bool) -> Any:
        """`is_flat`: the wrapper keeps one flat tensor for each group, and fails on one with nothing to train."""
        if feature_in_config(self._engine) is None:
            configure = functools.partial(self._for_our_path, configure)
        if optimizer is None:
            return configure(optimizer)
        groups = list(optimizer.param_groups)
        self._params = [list(group["params"]) for group in groups]
        self._check_params(optimizer)
        self._shown = [n for n, own in enumerate(self._params) if not is_flat or any(map(is_optimized_parameter, own))]
        if not self._shown:
            raise ArgumentError("The optimizer has nothing to train: all its parameters are frozen or empty.")
        self.has_idle_groups = len(self._shown) < len(groups)
        optimizer.param_groups[:] = [groups[number] for number in self._shown]
        try:
            return configure(optimizer)
        except BaseException:
            self._give_back(groups)
            raise
        finally:
            optimizer.param_groups[:] = groups

    def wrap_for_16_bits(self, configure: Configure, optimizer: Any, dtype: torch.dtype) -> Any:
        # The wrapper begins with a step on zero gradients, which would shift Adam's bias correction and decay weights.
        with replaced(optimizer, step=lambda: None):
            return self.wrap(lambda basic: configure(basic, dtype), optimizer, isinstance(optimizer, FusedAdam))

    def give_back_parameters(self) -> dict[int, list[torch.Tensor]]:
        """Returns what DeepSpeed had put in their place, by the groups' positions."""
        engine = self._engine
        if not self._params:
            return {}
        flats = {number: engine.basic_optimizer.param_groups[number]["params"] for number in self._shown}
        self._give_back(engine.basic_optimizer.param_groups)
        if engine.optimizer.optimizer is not engine.basic_optimizer:  # DeepSpeed builds Adagrad anew
            engine.optimizer.optimizer.state.clear()
            if getattr(engine.lr_scheduler, "optimizer", None) is engine.optimizer.optimizer:
                engine.lr_scheduler.optimizer = engine.basic_optimizer
            engine.optimizer.optimizer = engine.basic_optimizer
        return flats

    def adopt(self, flats: dict[int, list[torch.Tensor]], stage: WrappedStage, links: Links, patches: Patches) -> None:
        engine = self._engine
        choice = self._choice or self._choose(engine.basic_optimizer)
        obstacles = {
            "NVMe offload of the optimizer": getattr(engine.optimizer, "swap_optimizer", False),
            'an offload "ratio" below 1': len({flat.device.type for flat in stage.masters.flats}) > 1,
        }
        is_split = links.updater.is_model_parallel or len({layout.group for layout in stage.layouts}) > 1
        choice.settle(next(filter(obstacles.get, obstacles), None), is_split)
        stage.adopt_optimizer(links, choice, flats, patches)

    def catch_up(self) -> None:
        """Completes DeepSpeed's constructor for its own path."""
        for call in self._postponed:
            call()

    def stay_flat(self, feature: str) -> None:
        """On DeepSpeed's own path, which has optimizers of its own too."""
        choice, module = self._choice, type(self._engine.basic_optimizer).__module__
        if choice is not None and self._engine.zero_optimization() and not module.startswith("deepspeed."):
            choice.settle(feature, is_split=False)

    def _for_our_path(self, configure: Configure, optimizer: Any) -> Any:
        with postponing() as self._postponed:
            return configure(optimizer)

    @contextlib.contextmanager
    def _for_our_update(self, is_from_config: bool) -> Iterator[None]:
        """Any optimizer can step on the host. We pin what our update needs: torch never frees pinned memory."""
        engine, offload = self._engine, self._engine.zero_offload_optimizer()
        with contextlib.ExitStack() as undo:
            undo.enter_context(replaced(engine, zero_force_ds_cpu_optimizer=lambda: False))
            if offload is not None:
                undo.enter_context(replaced(offload, pin_memory=False))
            if is_from_config:
                undo.enter_context(deferring_builds())
            yield

    def _is_wrapped(self) -> bool:
        engine = self._engine
        return bool(engine.zero_optimization() or engine.fp16_enabled() or engine.bfloat16_enabled())

    def _choose(self, optimizer: Any) -> Choice:
        engine = self._engine
        device = torch.device("cpu" if engine.zero_use_cpu_optimizer() else engine.device)
        is_flat = isinstance(optimizer, FusedAdam) or (engine.bfloat16_enabled() and engine.pipeline_parallelism)
        return Choice.of(optimizer, self._asked_layout, device, not engine.zero_optimization() and not is_flat)

    def _give_back(self, groups: list[dict[str, Any]]) -> None:
        for group, params in zip(groups, self._params, strict=True):
            group["params"] = params

    def _check_params(self, optimizer: Any) -> None:
        model = self._engine.module
        if any(other.basic_optimizer is optimizer and other.module is not model for other in live_engines()):
            raise ArgumentError(f"Another engine uses this optimizer. {_ONE_EACH}")
        given = {param for params in self._params for param in params}
        outsiders = given - set(model.parameters()) if self._engine.zero_optimization() else ()
        if any(param.requires_grad and not hasattr(param, "ds_id") for param in outsiders):
            raise ArgumentError(f"ZeRO cannot train parameters that are outside the model. {_ONE_EACH}")


def _earlier_state(optimizer: Any) -> list[dict[str, Any]]:
    """An optimizer that has served an engine brings its state to the next. Returns each parameter's, still lazy."""
    if not isinstance(state := getattr(optimizer, "state", None), StateView):
        return []
    if any(other.basic_optimizer is optimizer for other in live_engines()) or state.access.masters.on_disk:
        raise ArgumentError(f"Another engine has this optimizer's state. {_ONE_EACH}")
    members = [each for each in OptimizerTree(optimizer).members.values() if isinstance(each.state, StateView)]
    for member in members:
        entries = {key: value.copy() if isinstance(value, ParamState) else value for key, value in member.state.items()}
        member.state = collections.defaultdict(dict, entries)
    return [entries for member in members for entries in member.state.values() if isinstance(entries, dict)]


@contextlib.contextmanager
def contiguous_parameters(model: torch.nn.Module, for_good: bool) -> Iterator[None]:
    """The first broadcast needs them, and ZeRO does for good."""
    strided = [(param, param.data) for param in model.parameters() if not _has_plain_strides(param)]
    for param, data in strided:
        param.data = torch.empty(data.shape, dtype=data.dtype, device=data.device).copy_(data)
    yield
    for param, data in () if for_good else strided:
        param.data = data.copy_(param.data)


def _has_plain_strides(param: torch.Tensor) -> bool:
    # A dimension of size 1 can have any stride and still count as contiguous.
    return param.layout != torch.strided or (param.is_contiguous() and param.stride()[-1:] in ((), (1,)))


def _forget_groups(scheduler: Any, dropped: list[int], count: int) -> None:
    """DeepSpeed removes groups with no parameters at all; a scheduler built before keeps lists with one item each."""
    for owner, name in per_group_lists(scheduler):
        values = getattr(owner, name, None)
        if isinstance(values, list) and len(values) == count:
            setattr(owner, name, [value for position, value in enumerate(values) if position not in dropped])
