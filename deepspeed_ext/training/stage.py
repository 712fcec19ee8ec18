"""What training needs to know of a ZeRO stage. runtime/stages has a subclass for each of DeepSpeed's optimizers."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch

from ..comm.group import CommGroup
from ..config.settings import Settings
from ..gradients.storage import Place, Storage
from ..optim.masters import Masters
from ..optim.nested import tensors_in
from ..optim.shard_step import Gradients
from ..optim.sharded import ShardedOptimizer
from ..reduction.layout import ShardLayout
from ..zero3.params import full_shape, gathered
from .adapter import EngineAdapter


class Stage(Storage):
    """Owns the layouts and the stores. By itself it is an engine with no optimizer."""

    sharded: ShardedOptimizer | None = None  # where there are master weights

    def __init__(self, adapter: EngineAdapter, settings: Settings) -> None:
        super().__init__()
        self.adapter, self.optimizer, self.settings = adapter, adapter.optimizer, settings
        self.layouts: list[ShardLayout] = []

    def make_layouts(self) -> list[ShardLayout]:
        """Those that have not been made yet."""
        return []

    def has_changed(self) -> bool:
        """Whether `make_layouts` has something to catch up with."""
        return False

    def find_masters(self) -> Masters:
        """Says where the master weights lie, once the layouts are made."""
        return Masters()

    def step(self, grads: Gradients) -> None:
        """Has the optimizer step."""

    def update_scale(self, has_overflow: bool) -> None:
        """After an update, or in the place of one."""

    def set_norm(self, norm: float) -> None:
        """For `get_global_grad_norm`."""
        self.adapter.set_global_norm(norm)

    def in_checkpoint(self) -> contextlib.AbstractContextManager[object]:
        """A block in which `state_dict` and `load_state_dict` of the engine's optimizer are those of its files."""
        return contextlib.nullcontext()

    def after_load(self) -> None:
        """On all ranks."""

    def state_tensors(self) -> list[torch.Tensor]:
        """This rank's part of the optimizer's state."""
        if self.sharded is not None:
            return self.sharded.state_tensors()
        return [tensor for _, tensor in tensors_in(dict(getattr(self.adapter.basic_optimizer, "state", {})))]

    @functools.cached_property
    def masters(self) -> Masters:
        return self.find_masters()

    def place_of(self, layout: ShardLayout) -> Place:
        part = self.masters.parts.get(layout.param)
        if part is None or part.flat in self.masters.on_disk:
            return super().place_of(layout)
        return Place(part.flat, part.offset, part.numel, part.layout.group.size / layout.group.size)

    def updated_weights(self, holder: Any) -> torch.Tensor:
        return self.masters.flats[holder].reshape(-1) if isinstance(holder, int) else self.own_weights(holder)

    def is_final(self, param: torch.Tensor) -> bool:
        return param.__dict__.get("ds_grad_is_ready", True)  # DeepSpeed's tiled layers clear it until their last tile

    def gathered_params(self, params: Sequence[torch.Tensor]) -> contextlib.AbstractContextManager[object]:
        return gathered(params)

    def group_of(self, param: Any) -> CommGroup:
        if hasattr(param, "ds_process_group"):
            return CommGroup.of(param.ds_process_group)
        return self.adapter.replicas_of(param)

    def divisor_of(self, param: Any) -> float:
        return self.adapter.divisor_of(param, self.group_of(param))

    def _add_layout(
        self, param: Any, comm_dtype: torch.dtype, accum_dtype: torch.dtype | None, **place: Any
    ) -> ShardLayout:
        adapter, index, group = self.adapter, len(self.layouts), self.group_of(param)
        if adapter.wants_fp32_sums(accum_dtype or param.dtype):
            accum_dtype = torch.float32
        gradient: Any = {
            "name": adapter.param_names.get(param, f"<parameter {index} of the optimizer>"),
            "index": index,
            "divisor": self.divisor_of(param),
            "fixed_accum_dtype": accum_dtype,
            "counts_in_norm": adapter.counts_in_norm(param, group),
        }
        self.layouts.append(ShardLayout(param, full_shape(param), group, comm_dtype, **gradient, **place))
        return self.layouts[-1]
