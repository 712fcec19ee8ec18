"""What training needs to know of a ZeRO stage. runtime/stages has a subclass for each of DeepSpeed's optimizers."""

import contextlib
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from ..comm.group import CommGroup
from ..gradients.storage import Place, Storage
from ..optim.masters import Masters
from ..reduction.layout import ShardLayout
from ..zero3.params import full_shape, gathered
from .adapter import EngineAdapter


class Stage(Storage):
    """Owns the layouts, and our views of DeepSpeed's gradient buffers. By itself it is an engine with no optimizer."""

    def __init__(self, adapter: EngineAdapter) -> None:
        super().__init__()
        self.adapter, self.optimizer = adapter, adapter.optimizer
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

    def holding_still(self, params: list[torch.Tensor]) -> contextlib.AbstractContextManager[object]:
        """A block in which the optimizer's step leaves these parameters and their state as they are."""
        return contextlib.nullcontext()

    def return_to_flat_buffer(self, params: Iterable[torch.Tensor]) -> None:
        """Follows `param.data = ...`, for an optimizer that does not do so at each step."""

    @functools.cached_property
    def masters(self) -> Masters:
        return self.find_masters()

    def place_of(self, layout: ShardLayout) -> Place:
        part = self.masters.parts.get(layout.param)
        if part is None or part.flat in self.masters.on_disk:
            return super().place_of(layout)
        share = part.layout.group.size / layout.group.size
        return Place(part.flat, part.offset, part.layout.stop - part.layout.start, share)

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
        index, divisor = len(self.layouts), self.divisor_of(param)
        name = self.adapter.param_names.get(param, f"<parameter {index} of the optimizer>")
        gradient: Any = {"name": name, "index": index, "divisor": divisor, "fixed_accum_dtype": accum_dtype}
        self.layouts.append(
            ShardLayout(param, full_shape(param), self.group_of(param), comm_dtype, **gradient, **place)
        )
        return self.layouts[-1]
