"""Makes the hollow device known to torch, DeepSpeed and our kernels, as one GPU of many. It cannot be undone."""

import ctypes
import dataclasses
import functools
import importlib
import os
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.ops.op_builder.builder import OpBuilder

from .. import _torch
from ..comm import foreign
from ..ops import kernels
from . import operators
from .accelerator import Accelerator, act_as_cuda, constant, device_module, operator_named
from .ledger import LEDGER

DEVICE = "hollow"
# For a device that it does not know, torch would put these together from others. CUDA has a kernel for each.
_FUSED = """
    copy_ index.Tensor native_layer_norm native_group_norm convolution convolution_backward silu_backward mish_backward
""".split()
_libraries: list[torch.library.Library] = []  # their kernels last as long as they do
taken_errors: list[Exception] = []


def install() -> None:
    _torch.check(_torch.FOR_THE_PLAN)
    _torch.add_python_device(DEVICE, device_module(), _take_pending_error)
    torch.accelerator.synchronize = constant(None)
    vars(torch)["Event"] = _Event
    torch.autograd.set_multithreading_enabled(False)
    aten, c10d, everything = _libraries[:] = [torch.library.Library(name, "IMPL") for name in ("aten", "c10d", "_")]
    for name in ("alltoall_base_", "allgather_into_tensor_coalesced_"):  # the fake backend's would copy, or refuse
        c10d.impl(name, _collective, "PrivateUse1")
    everything.fallback(operators.run, "PrivateUse1")
    for operator in [*map(operator_named, _FUSED), _torch.TO_COPY.default, _torch.GROUPED_MM.default]:
        aten.impl(operator, functools.partial(operators.run, operator), "PrivateUse1")
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        aten.impl("scaled_dot_product_attention", _attention, key)
    act_as_cuda(DEVICE, aten, everything)

    _HollowAccelerator.install()
    OpBuilder.load = constant(_NoOps())
    torch.nn.Parameter.__repr__ = constant("a parameter")  # type: ignore[method-assign]  # stage 3 formats each one
    importlib.import_module("deepspeed.runtime.zero.muon.muon_optimizer")  # or each job's process would, for a second
    _torch.watch_writes = _torch.is_unwritten = constant(True)  # as with CUDA's allocator, which has copy-on-write
    foreign.collectives_started = constant(0)  # NCCL counts them, which lets stage 0 reduce during backward
    names = [field.name for field in dataclasses.fields(kernels.Kernels) if field.name not in ("native", "rebinding")]
    idle: dict[str, Any] = dict.fromkeys(names, _kernel)
    kernels.native_kernels = constant(kernels.Kernels(True, **idle))


def join_ranks(ranks: int) -> None:
    """As the first. The others do not exist, and collectives move nothing."""
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(ranks), MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    dist.Backend.register_backend("fake", _torch.fake_backend, devices=["cpu", DEVICE])
    dist.init_process_group("fake", rank=0, world_size=ranks, store=dist.HashStore())


def _take_pending_error() -> None:
    """When a hook raises, autograd calls the device with that error still set, which would abort the process."""
    try:
        ctypes.pythonapi.Py_IsInitialized()  # any such call raises it
    except Exception as error:
        taken_errors.append(error)


def _kernel(*args: Any, **kwargs: Any) -> None:
    """Our kernels allocate nothing. What they touch is the engine's."""
    for tensor in _torch.tree_leaves((args, kwargs)):
        if isinstance(tensor, torch.Tensor) and (found := LEDGER.find(tensor)) and found.kind == "activations":
            found.kind = "buffers"


def _collective(*args: Any, **kwargs: Any) -> Any:
    _kernel(*args)
    return _torch.finished_work()


class _NoOps:
    """In place of each of DeepSpeed's compiled libraries."""

    def __getattr__(self, name: str) -> Any:
        return constant(0)


def _attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **unused: Any,
) -> torch.Tensor:
    """As CUDA chooses: one kernel that keeps no scores. Only the one without a mask lets heads share their keys."""
    query, key, value = (each if each.dim() == 4 else each.flatten(0, -3)[None] for each in (query, key, value))
    if attn_mask is None and query.size(-1) == value.size(-1):
        return _torch.flash_attention(query, key, value, dropout_p, is_causal)[0]
    if (sharing := query.size(1) // key.size(1)) > 1:
        key, value = key.repeat_interleave(sharing, 1), value.repeat_interleave(sharing, 1)
    if attn_mask is not None:
        attn_mask = attn_mask.to(query.dtype).expand(*query.shape[:-1], key.size(-2))
    return _torch.efficient_attention(query, key, value, attn_mask, True, dropout_p, is_causal)[0]


class _Event(torch.Event):
    synchronize, elapsed_time = constant(None), constant(0.0)


class _HollowAccelerator(Accelerator):
    NAME, Event = DEVICE, _Event
    communication_backend_name = constant("fake")
    total_memory = available_memory = constant(1 << 60)
