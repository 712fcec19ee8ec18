"""torch's own samples for its operators, with a partitioned weight or a sharded gradient as the first operand."""

import collections
import functools
import warnings

import pytest
import torch
from harness import DEVICE, Setup
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from deepspeed_ext.errors import UnsupportedError

pytestmark = [pytest.mark.slow, pytest.mark.ranks(2), pytest.mark.skipif(DEVICE.type != "cpu", reason="the samples'")]
# They make uninitialized tensors, or show memory beyond the operand.
NOT_COMPARABLE = ("empty", "new_empty", "resize", "as_strided", "nn.functional.rrelu")


@functools.cache
def samples():
    return list(first_samples())


def first_samples():
    from torch.testing._internal.common_methods_invocations import op_db

    for info in op_db:
        if torch.float32 in info.supported_dtypes("cpu") and not info.name.startswith(NOT_COMPARABLE):
            torch.manual_seed(0)
            given = (each for each in info.sample_inputs("cpu", torch.float32) if type(each.input) is torch.Tensor)
            fit = (each for each in given if each.input.layout is torch.strided and 1 < each.input.numel() < 2000)
            if (sample := next(fit, None)) is not None:
                yield info, sample


class OnePerShape(nn.Module):
    def __init__(self, shapes):
        super().__init__()
        for shape in shapes:
            self.register_parameter(str(tuple(shape)), nn.Parameter(torch.zeros(shape)))

    def forward(self):
        return sum(param.sum() for param in self.parameters())


def outcome(function, first, sample):
    args, kwargs = tree_map_only(torch.Tensor, torch.clone, (sample.args, sample.kwargs))
    torch.manual_seed(0)
    results = [each for each in tree_leaves(function(first, *args, **kwargs)) if isinstance(each, torch.Tensor | float)]
    values = [each.detach().clone() if isinstance(each, torch.Tensor) else each for each in results]
    roots = [each for each in results if getattr(each, "requires_grad", False) and each.is_floating_point()]
    total = sum(each.to_dense().sin().sum() for each in roots)
    return values, torch.autograd.grad(total, first, allow_unused=True) if roots else None, first.detach().clone()


@pytest.mark.long
@pytest.mark.parametrize("operand", ["weight", "gradient"])
def test_every_operator_is_right_or_refused(operand):
    warnings.simplefilter("ignore")
    cases, counts, wrong = samples(), collections.Counter(), []
    model = OnePerShape(dict.fromkeys(sample.input.shape for _, sample in cases))
    engine = Setup(3, persist_below=0).engine(lambda: model, ext={"gather_on_use": True})
    engine.backward(engine())
    for info, sample in cases:
        param = getattr(model, str(tuple(sample.input.shape)))
        for function in filter(None, [info.op, info.inplace_variant]):
            lazy = param.grad if operand == "gradient" else param if function is info.op else param.data
            lazy.data.copy_(sample.input)
            plain = sample.input.contiguous().clone().requires_grad_(lazy.requires_grad)
            try:
                expected = outcome(function, plain, sample)
            except Exception:
                continue
            try:
                torch.testing.assert_close(outcome(function, lazy, sample), expected, equal_nan=True)
                counts["right"] += 1
            except UnsupportedError:
                counts["refused"] += 1
            except Exception as error:
                wrong.append(f"{info.full_name}{'_' * (function is not info.op)}: {error!r:.150}")
    assert not wrong, "\n".join(wrong)
    assert counts["right"] > 600 and counts["refused"] < 15, counts
