"""The torch operations that stand in for the kernels on a device."""

import itertools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from deepspeed_ext.ops import fallback, reference
from deepspeed_ext.ops.self_check import _exercise

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.mark.parametrize(("source", "target"), list(itertools.product(DTYPES, repeat=2)))
def test_they_agree_with_the_reference(source, target):
    values = torch.randn(36726, generator=torch.Generator().manual_seed(0)).to(source)
    found, expected = (_exercise(kernels, values, target) for kernels in (fallback, reference))
    rounding = 2 * max(torch.finfo(source).eps, torch.finfo(target).eps, 1e-5)
    torch.testing.assert_close(found, expected, rtol=rounding, atol=1e-3)


def test_their_number_does_not_grow_with_the_tensors_and_none_is_in_float64():
    class Operations(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **(kwargs or {}))
            self.count += not operator.is_view
            assert not (torch.is_tensor(result) and result.dtype == torch.float64 and result.numel() > 300)
            return result

    grads, stores = ([torch.ones(size, dtype=torch.bfloat16) for _ in range(300)] for size in (800, 100))
    flat, squares = torch.empty(300 * 800, dtype=torch.bfloat16), torch.zeros(300, dtype=torch.float64)
    with Operations() as operations:
        fallback.flatten(grads, flat, 8, 1 / 8, squares)
        fallback.unflatten(flat[: 300 * 100], stores, 1, 1.0, True)
        fallback.measure(stores, squares)
    assert operations.count < 20 and squares[0].item() == pytest.approx(800 / 64 + 100 * 1.125**2)
