"""One ZeRO-3 parameter as an engine sees it. Whether it is whole stays in DeepSpeed's `ds_status`."""

import enum
from collections.abc import Callable
from typing import Any

import torch
from deepspeed.runtime.torch_autocast import has_comm_dtype

from ..comm.group import CommGroup, Wait
from ..ops.kernels import NATIVE_DTYPES
from ..reduction.layout import ShardLayout
from . import disk
from .params import AVAILABLE, NOT_AVAILABLE
from .weight_on_use import WEIGHT


class Route(enum.Enum):
    """Whose code gathers it."""

    OURS = enum.auto()
    DEEPSPEEDS_IN_A_PASS = enum.auto()  # if the ranks agree: it has a secondary partition, or travels in fewer bits
    DEEPSPEEDS = enum.auto()  # its partition is quantized


class ZeroParam:
    """Owns the count of its users, and the gather that is bringing it."""

    def __init__(self, param: Any, index: int, device: torch.device) -> None:
        self.param, self.index, self.bit, self.numel = param, index, 1 << index, int(param.ds_numel)
        self._attributes = vars(param)
        self.is_persistent = bool(param.ds_persist or not self.numel)
        self.is_on_disk = disk.is_on_disk(param)
        shape, group = torch.Size(param.ds_shape), CommGroup.of(param.ds_process_group)
        self.layout, self.device_type = ShardLayout(param, shape, group, param.dtype, index=index), device.type
        self.route = self._find_route()
        self.block = self.bit  # the parameters that are gathered with it, as a bit set
        self.users = 0
        self.arrival: Wait | None = None
        self.announce_backward: Callable[[], None] | None = None  # of the latest call that has used it
        self.empty = torch.empty(0, dtype=param.dtype, device=device)

    @property
    def is_whole(self) -> bool:
        return self.param.ds_status is AVAILABLE

    @property
    def is_missing(self) -> bool:
        return self.param.ds_status is NOT_AVAILABLE and self.arrival is None

    @property
    def has_secondary(self) -> bool:
        return self.param.ds_secondary_tensor is not None

    @property
    def partition(self) -> torch.Tensor:
        return self.param.ds_tensor

    def uncovered(self) -> Any:
        if WEIGHT in self._attributes:
            self._attributes[WEIGHT].uncover()
        return self.param

    def install(self, whole: torch.Tensor) -> None:
        param = self.uncovered() if WEIGHT in self._attributes else self.param
        param.data, param.ds_status = whole, AVAILABLE

    def free(self) -> None:
        self.param.ds_status = NOT_AVAILABLE
        if not (WEIGHT in self._attributes and self._attributes[WEIGHT].cover()):
            self.param.data = self.empty

    def _find_route(self) -> Route:
        param = self.param
        stored = param.nvme_swapper.dtype if self.is_on_disk else param.ds_tensor.dtype
        if stored != param.dtype and self.numel:
            return Route.DEEPSPEEDS
        is_plain = stored in NATIVE_DTYPES and param.ds_zero_param_process_group is None and not has_comm_dtype(param)
        return Route.OURS if is_plain or self.is_persistent else Route.DEEPSPEEDS_IN_A_PASS


def mask_of(params: list[ZeroParam]) -> int:
    mask = 0
    for each in params:
        mask |= each.bit
    return mask
