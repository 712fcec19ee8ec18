"""One ZeRO-3 parameter in the books of an engine. Its state is that of its `Weight`."""

import dataclasses
import enum
from collections.abc import Iterable
from typing import Any

import torch
from deepspeed.runtime.torch_autocast import has_comm_dtype

from .._torch import new_empty
from ..comm.context import CommContext
from ..ops.kernels import NATIVE_DTYPES
from . import disk
from .lazy_weight import weight_of
from .units import Holds
from .weight import WHOLE


class Route(enum.Enum):
    """Whose code gathers it."""

    OURS = enum.auto()
    DEEPSPEEDS_IN_A_PASS = enum.auto()  # if the ranks agree: it has a secondary partition, or travels in fewer bits
    DEEPSPEEDS = enum.auto()  # its partition is quantized


class ZeroParam:
    """It has no state of its own."""

    __slots__ = "bit block device_type holds index is_on_disk is_persistent layout numel param route weight".split()

    def __init__(self, param: Any, index: int, comm: CommContext, holds: Holds) -> None:
        device = comm.device
        self.param, self.index, self.bit, self.numel = param, index, 1 << index, int(param.ds_numel)
        self.weight = weight = weight_of(param)
        weight.calls = comm.kernels.rebinding
        weight.follow()
        weight.move_home(new_empty(param.dtype, device).device)
        self.is_persistent = bool(param.ds_persist or not self.numel)
        self.is_on_disk = disk.is_on_disk(param)
        dtype = param.dtype if weight.is_quantized or not self.numel else weight.stored_dtype
        self.layout, self.device_type = dataclasses.replace(weight.layout, comm_dtype=dtype, index=index), device.type
        self.route = self._find_route()
        self.block = self.bit  # the parameters that are gathered with it, as a bit set
        self.holds = holds

    @property
    def is_whole(self) -> bool:
        return self.weight.state is WHOLE

    @property
    def has_secondary(self) -> bool:
        return self.param.ds_secondary_tensor is not None

    @property
    def partition(self) -> torch.Tensor:
        return self.param.ds_tensor

    def _find_route(self) -> Route:
        param = self.param
        stored = self.layout.comm_dtype
        if self.weight.is_quantized and self.numel:
            return Route.DEEPSPEEDS
        is_plain = stored in NATIVE_DTYPES and param.ds_zero_param_process_group is None and not has_comm_dtype(param)
        return Route.OURS if is_plain or self.is_persistent else Route.DEEPSPEEDS_IN_A_PASS


def mask_of(params: Iterable[ZeroParam]) -> int:
    mask = 0
    for each in params:
        mask |= each.bit
    return mask
