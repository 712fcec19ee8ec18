"""Lets DeepSpeed's constructor take models and optimizers that it would fail on, and chooses the optimizer's layout."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from deepspeed.ops.adam import FusedAdam
from deepspeed.runtime.engine import DeepSpeedEngine

from .._torch import per_group_lists
from ..compat.releases import empty_parameters_frozen
from ..errors import ArgumentError, UnsupportedError
from ..optim.trial import Needs
from ..patching import Patches, replaced, with_globals
from ..training import idle_groups
from ..training.adapter import live_engines
from .parts import Training
from .stages.partitioned import PartitionedStage
from .stages.stage0 import UnfusedStage0
from .stock_path import is_deepspeeds_muon
from .whole import factory
from .whole.choice import Choice, LateHooks
from .whole.layout import WholeLayout

_taken_apart: "weakref.WeakSet[torch.optim.Optimizer]" = weakref.WeakSet()  # their groups hold master weights now
_ONE_EACH = "Give each engine a new optimizer of its own, over the parameters of its model."

Configure = Callable[..., Any]  # one of DeepSpeed's methods


class OptimizerBuilder:
    """Owns what is learned of the optimizer while DeepSpeed wraps it. It lasts as long as the engine's constructor."""

    def __init__(self, engine: DeepSpeedEngine, asked_layout: str | None) -> None:
        self._engine, self._asked_layout = engine, asked_layout
        self.idle_groups: idle_groups.IdleGroups = {}
        self.given_params: list[torch.Tensor] = []  # what the optimizer held before it was wrapped
        self._choice: Choice | None = None

    def configure(self, configure: Configure, optimizer: Any, model_parameters: Any) -> None:
        engine = self._engine
        if isinstance(optimizer, torch.optim.Optimizer) and optimizer in _taken_apart:
            raise ArgumentError(f"Another engine has replaced this optimizer's parameters with its copies. {_ONE_EACH}")
        groups = list(getattr(optimizer, "param_groups", ()))
        if callable(optimizer) and not isinstance(optimizer, torch.optim.Optimizer):
            optimizer = functools.partial(
                factory.build, optimizer, engine.module, lambda o: self._choose(o).wants_whole
            )
        with empty_parameters_frozen(engine.module):
            configure(optimizer, model_parameters)
        if self.given_params:
            _taken_apart.add(engine.basic_optimizer)
        kept = set(map(id, engine.basic_optimizer.param_groups))
        if dropped := [position for position, group in enumerate(groups) if id(group) not in kept]:
            _forget_groups(engine.client_lr_scheduler, dropped, len(groups))

    def check(self, optimizer: Any) -> Any:
        engine, check = self._engine, DeepSpeedEngine._do_optimizer_sanity_check
        is_wrapped = engine.zero_optimization() or engine.fp16_enabled() or engine.bfloat16_enabled()
        if is_wrapped and not is_deepspeeds_muon(optimizer):
            self._choice = self._choose(optimizer)
        if self._choice and self._choice.wants_whole:  # DeepSpeed's doubt is whether it is right on flat slices
            check = with_globals(check, is_zero_supported_optimizer=lambda _: True)
        return check(engine, optimizer)

    def wrap(self, configure: Configure, optimizer: Any, is_flat: bool) -> Any:
        """`is_flat`: the wrapper keeps one flat tensor for each group, and fails on an idle one."""
        if optimizer is None:
            return configure(optimizer)
        self._note_params(optimizer)
        if not is_flat or not (idle := idle_groups.find_idle_groups(optimizer)):
            return configure(optimizer)
        if len(idle) == len(optimizer.param_groups):
            raise ArgumentError("The optimizer has nothing to train: all its parameters are frozen or empty.")
        self.idle_groups = idle
        with idle_groups.hidden(idle, optimizer):
            wrapper = configure(optimizer)
        for position, group in idle.items():
            group["params"] = []
            if wrapper.optimizer is not optimizer:  # DeepSpeed builds Adagrad anew
                wrapper.optimizer.param_groups.insert(position, group)
        return wrapper

    def wrap_for_16_bits(self, configure: Configure, optimizer: Any, dtype: torch.dtype) -> Any:
        # The wrapper begins with a step on zero gradients, which would shift Adam's bias correction and decay weights.
        with replaced(optimizer, step=lambda: None):
            return self.wrap(lambda basic: configure(basic, dtype), optimizer, isinstance(optimizer, FusedAdam))

    def settle_layout(self, training: Training, patches: Patches) -> None:
        engine, stage = self._engine, training.stage
        if self._choice is None or not stage.masters.parts or isinstance(stage, UnfusedStage0):  # that has whole ones
            return
        groups = len(set(getattr(engine.optimizer, "sub_group_to_group_id", {}).values()))
        calls = len(stage.masters.flats) if isinstance(stage, PartitionedStage) else 1
        choice = self._choice.given_calls(calls, groups, shows_all_groups=bool(groups))
        if getattr(engine.optimizer, "swap_optimizer", False):
            return self.stay_flat("NVMe offload of the optimizer", choice)
        is_partial = engine.zero_optimization_partition_weights() and engine.zero_partial_offload() < 1
        is_split = training.updater.is_model_parallel or len({layout.group for layout in stage.layouts}) > 1
        if choice.settle('an offload "ratio" below 1' if is_partial else None, is_split):
            layout = WholeLayout(engine.optimizer, choice, stage.masters, training.comm)
            layout.patches.set(engine.optimizer, "layout", layout)
            patches.on_undo(layout.patches.undo)
        elif choice.asked is None and choice.verdict.needs is Needs.ELEMENTS:
            training.updater.check_optimizer = LateHooks(engine.basic_optimizer, [each.shape for each in stage.layouts])

    def stay_flat(self, feature: str, settled: Choice | None = None) -> None:
        """Settles on flat slices: on DeepSpeed's own path, and where the state is never in memory all at once."""
        if (choice := self._choice) is not None and self._engine.zero_optimization():
            if choice.wants_whole and not self._engine.zero_allow_untested_optimizer():
                raise UnsupportedError(f"{choice.tree.name} needs whole parameters, which {feature} cannot give it.")
            (settled or choice).settle(feature, is_split=False)

    def _choose(self, optimizer: Any) -> Choice:
        device = torch.device("cpu" if self._engine.zero_use_cpu_optimizer() else self._engine.device)
        return Choice.of(optimizer, self._asked_layout, device)

    def _note_params(self, optimizer: Any) -> None:
        model = self._engine.module
        if any(other.basic_optimizer is optimizer and other.module is not model for other in live_engines()):
            raise ArgumentError(f"Another engine uses this optimizer, whose parameters this one replaces. {_ONE_EACH}")
        self.given_params = [param for group in optimizer.param_groups for param in group["params"]]
        outsiders = set(self.given_params) - set(model.parameters()) if self._engine.zero_optimization() else ()
        if any(param.requires_grad and not hasattr(param, "ds_id") for param in outsiders):
            raise ArgumentError(f"ZeRO cannot train parameters that are outside the model. {_ONE_EACH}")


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
