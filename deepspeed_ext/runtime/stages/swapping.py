"""Stage 3's master weights and optimizer state, and the model's partitions. Any of them may lie on NVMe.

Note [Gradients under NVMe offload]
DeepSpeed accumulates this rank's partition of the gradients in host memory, writes a copy in fp32 to disk at the end of
backward, and reads that back in the step. Our update reads the first of these, so the gradients never go to disk.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from ...compat.releases import can_release_without_writing
from ...optim.masters import Masters, Part
from ...zero3 import disk
from ...zero3.params import has_partition


class SwappedMasters(Masters):
    """Owns the set of flat tensors that are in memory for now."""

    def __init__(self, wrapper: Any, parts: Iterable[Part]) -> None:
        super().__init__(wrapper.fp32_partitioned_groups_flat, parts)
        self.on_disk = frozenset(filter(wrapper._swappable_optimizer_subgroup, range(len(self.flats))))
        self._swapper, self._next = wrapper.optimizer_swapper, wrapper.next_swappable_fp32_partitioned_groups
        self._lent: dict[int, bool] = {}  # and whether each is to be written

    @contextlib.contextmanager
    def in_memory(self, flat: int, write: bool = True, in_turn: bool = False) -> Iterator[None]:
        """Unless `in_turn`, nothing stays in flight, because the next may be any other."""
        if flat not in self.on_disk or flat in self._lent:
            self._lent.update({flat: True} if write and flat in self._lent else {})
            yield
            return
        master: Any = self.flats[flat]
        swapper, following = self._swapper, self._next[flat] if in_turn else None
        with torch.inference_mode(False):
            swapper.swap_in_optimizer_state(parameter=master, async_parameter=following)
        self._lent[flat] = write
        try:
            yield
        finally:
            if self._lent.pop(flat) or not can_release_without_writing(swapper):
                swapper.swap_out_optimizer_state(parameter=master, async_swap=following is not None)
            else:
                swapper.release_swap_buffers(parameter=master)
            swapper.swap_params_info[master.ds_id].release_memory()  # the pipelined swapper would keep new state

    def weight_of(self, part: Part) -> tuple[torch.Tensor | None, int]:
        param: Any = part.layout.param
        if part.flat in self.buffers:
            return super().weight_of(part)
        return None if disk.is_on_disk(param) else param.ds_tensor, 0

    def weights_of(self, params: list[Any]) -> list[torch.Tensor]:
        return [param.ds_tensor for param in params]

    def editing_weight(self, part: Part) -> contextlib.AbstractContextManager[torch.Tensor]:
        return disk.editing(part.layout.param)

    def own_weights(self, part: Part) -> torch.Tensor:
        param = part.layout.param
        return disk.partition_of(param)[: part.numel] if has_partition(param) else super().own_weights(part)
