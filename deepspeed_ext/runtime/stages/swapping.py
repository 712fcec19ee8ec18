"""Stage 3's master weights and optimizer state on NVMe. Without that, all of this does nothing.

Note [Gradients under NVMe offload]
DeepSpeed accumulates this rank's partition of the gradients in host memory, writes a copy in fp32 to disk at the end of
backward, and reads that back in the step. Our stores are the first of these, and the step fills its swap buffer from
them. So the gradients take no more memory than in DeepSpeed, and never go to disk.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from ...compat.releases import can_release_without_writing
from ...patching import replaced


class Swapping:
    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer

    def has(self, sub_group: int) -> bool:
        return bool(self._optimizer._swappable_optimizer_subgroup(sub_group))

    @contextlib.contextmanager
    def in_memory(self, sub_group: int, write: bool = True) -> Iterator[None]:
        """A block in which a sub-group can be read and written. Nothing stays in flight: the next may be any other."""
        if not self.has(sub_group):
            yield
            return
        swapper, master = self._optimizer.optimizer_swapper, self._optimizer.fp32_partitioned_groups_flat[sub_group]
        with torch.inference_mode(False):
            swapper.swap_in_optimizer_state(parameter=master, async_parameter=None)
        try:
            with replaced(self._optimizer, _swappable_optimizer_subgroup=lambda _: False):
                yield
        finally:
            if write or not can_release_without_writing(swapper):
                swapper.swap_out_optimizer_state(parameter=master, async_swap=False)
            else:
                swapper.release_swap_buffers(parameter=master)
            self.release(sub_group)

    @contextlib.contextmanager
    def lending_gradients(self) -> Iterator[None]:
        """See Note [Gradients under NVMe offload]."""
        with contextlib.ExitStack() as undo:
            for sub_group in filter(self.has, range(len(self._optimizer.fp16_groups))):
                self._info(sub_group).unswapped_gradients = {0: self._optimizer.flat_grad_of(sub_group)}
                undo.callback(self._info(sub_group).release_unswapped_gradients)
            yield

    def release(self, sub_group: int) -> None:
        if self.has(sub_group):
            self._info(sub_group).release_memory()

    def _info(self, sub_group: int) -> Any:
        master = self._optimizer.fp32_partitioned_groups_flat[sub_group]
        return self._optimizer.optimizer_swapper.swap_params_info[master.ds_id]
