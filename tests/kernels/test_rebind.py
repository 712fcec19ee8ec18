"""The native calls of stage 3's weights do what those in Python do."""

import pytest
import torch
from torch import nn

from deepspeed_ext.ops.kernels import kernels_for
from deepspeed_ext.ops.rebind import IN_PYTHON


class Counting(torch.Tensor):
    __torch_function__ = nn.Parameter.__torch_function__

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return torch.tensor(42.0)


@pytest.fixture(params=["native", "torch"])
def calls(request):
    calls = kernels_for(torch.device("cpu"), request.param).rebinding
    assert all(
        (call is in_python) == (request.param == "torch") for call, in_python in zip(calls, IN_PYTHON, strict=True)
    )
    return calls


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("shape", [(2, 3), (3, 2), (1, 6)], ids=["alike", "reversed", "another"])
def test_rebind(calls, is_transposed, shape):
    tensors, sources = [torch.zeros(2, 3), torch.zeros(3, 2).t()], [torch.arange(8.0)[2:].view(shape)] * 2
    calls.rebind(tensors, sources, Counting, True, is_transposed)
    assert [(type(each), each.sum().item()) for each in tensors] == [(Counting, 42)] * 2
    calls.rebind(tensors, sources, torch.Tensor, False, is_transposed)
    for tensor, source in zip(tensors, sources, strict=True):
        assert type(tensor) is torch.Tensor and tensor.is_set_to(source.t() if is_transposed else source)


CHANGES = {
    "a write": lambda param: param.data.add_(1),
    "other data": lambda param: setattr(param, "data", param.data.clone()),
    "another view": lambda param: setattr(param, "data", param.data.t()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_noticed_and_a_read_is_not(calls, change):
    param = nn.Parameter(whole := torch.ones(3, 3))
    assert not calls.is_unwritten(param, whole)
    assert calls.watch_writes(whole) and (param @ param).sum() == 27 and calls.is_unwritten(param, whole)
    CHANGES[change](param)
    assert not calls.is_unwritten(param, whole)


def test_memory_that_torch_does_not_own_cannot_be_watched(calls):
    assert not calls.watch_writes(torch.frombuffer(bytearray(8), dtype=torch.float32))
