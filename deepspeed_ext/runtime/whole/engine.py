"""The engine's part in the whole layout: choosing it."""

import functools
from typing import Any

import torch
from deepspeed.runtime.engine import DeepSpeedEngine

from ...errors import UnsupportedError
from ...patching import Patches, replaced, with_globals
from ..parts import Training
from ..stock_path import is_deepspeeds_muon
from . import factory
from .choice import Choice
from .wrappers import WHOLE_SUBCLASS_OF, take_over


class OptimizerLayout(DeepSpeedEngine):
    _asked_layout: str | None = None
    _choice: Choice | None = None  # until it is settled

    def _configure_optimizer(self, client_optimizer: Any, model_parameters: Any) -> None:
        if callable(client_optimizer) and not isinstance(client_optimizer, torch.optim.Optimizer):
            client_optimizer = functools.partial(
                factory.build,
                client_optimizer,
                model=self.module,
                wants_whole=lambda optimizer: self._choose(optimizer).wants_whole,
            )
        super()._configure_optimizer(client_optimizer, model_parameters)

    def _do_optimizer_sanity_check(self, basic_optimizer: Any) -> Any:
        is_wrapped = self.zero_optimization() or self.fp16_enabled() or self.bfloat16_enabled()
        if is_wrapped and not is_deepspeeds_muon(basic_optimizer):
            self._choice = self._choose(basic_optimizer)
        if self._choice is None or not self._choice.wants_whole:
            return super()._do_optimizer_sanity_check(basic_optimizer)
        # DeepSpeed's doubt about an untested optimizer is whether it is right on flat slices.
        check = with_globals(DeepSpeedEngine._do_optimizer_sanity_check, is_zero_supported_optimizer=lambda _: True)
        return check(self, basic_optimizer)

    def _configure_fp16_optimizer(self, optimizer: Any, low_precision_dtype: torch.dtype) -> Any:
        if self._choice is None or not self._choice.wants_whole:
            return super()._configure_fp16_optimizer(optimizer, low_precision_dtype)
        # The wrapper begins with a step on zero gradients, from which GaLore would take its first projection.
        with replaced(optimizer, step=lambda: None):
            return super()._configure_fp16_optimizer(optimizer, low_precision_dtype)

    def _choose(self, optimizer: Any) -> Choice:
        device = torch.device("cpu" if self.zero_use_cpu_optimizer() else self.device)
        return Choice.of(optimizer, self._asked_layout, device)

    def _settle_layout(self, training: Training, patches: Patches) -> None:
        if getattr(self.optimizer, "swap_optimizer", False):
            return self._stay_flat("NVMe offload of the optimizer")
        choice, self._choice = self._choice, None
        if choice is not None and type(self.optimizer) in WHOLE_SUBCLASS_OF:
            layouts = training.stage.layouts
            is_partial = self.zero_optimization_partition_weights() and self.zero_partial_offload() < 1
            is_split = training.updater.is_model_parallel or len({layout.group for layout in layouts}) > 1
            if choice.settle('an offload "ratio" below 1' if is_partial else None, is_split):
                take_over(self.optimizer, choice, layouts, training.comm, patches)

    def _stay_flat(self, feature: str) -> None:
        """On DeepSpeed's own path, and where the optimizer's state is never in memory all at once."""
        choice, self._choice = self._choice, None
        if choice is not None and self.zero_optimization():
            if choice.wants_whole and not self.zero_allow_untested_optimizer():
                raise UnsupportedError(f"{choice.tree.name} needs whole parameters, which {feature} cannot give it.")
            choice.settle(feature, is_split=False)
