"""The fused update, against torch's own Adam."""

import itertools

import pytest
import torch

from deepspeed_ext.ops import kernels
from deepspeed_ext.ops.adam import AdamOptions, Piece, table_of

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
SIZES = [1, 7, 8, 9, 0, 255, 8191, 8193, 32769, 70001, 0]
ADAMW = AdamOptions(0.01, 0.9, 0.99, 1e-8, 0.1, decoupled=True)


@pytest.fixture(params=["native", "torch"])
def chosen(request, device):
    return kernels.kernels_for(device, request.param)


class Flats:
    """Pieces of `sizes`, with other gaps between them in the state, the gradient and the weight."""

    def __init__(self, device, grad=torch.bfloat16, weight=torch.bfloat16, sizes=SIZES, gaps=(0, 3, 1)):
        generator = torch.Generator().manual_seed(0)
        starts = [[0, *itertools.accumulate(size + gap for size in sizes)] for gap in gaps]
        self.pieces = [Piece(size, 0, m, 0, g, 0, w) for size, m, g, w in zip(sizes, *starts, strict=False)]
        self.master, self.grad, self.weight = (torch.randn(s[-1], generator=generator).to(device) for s in starts)
        self.grad, self.weight = self.grad.to(grad), self.weight.to(weight)
        self.exp_avg, self.exp_avg_sq = torch.zeros_like(self.master), torch.zeros_like(self.master)
        for master, weight in zip(self.views("master"), self.views("weight"), strict=True):
            weight.copy_(master)

    def views(self, name):
        offset = f"{name}_offset" if name in ("grad", "weight") else "master_offset"
        return [getattr(self, name).narrow(0, getattr(piece, offset), piece.numel) for piece in self.pieces]

    def step(self, chosen, steps=1, factor=1.0, options=ADAMW, **keywords):
        steps = torch.as_tensor(steps).expand(len(self.pieces))
        lists = [[getattr(self, name)] for name in ("master", "exp_avg", "exp_avg_sq", "grad", "weight")]
        chosen.adam(table_of(self.pieces), steps, *lists, factor, options, **keywords)


def check_against_torch(chosen, flats, options=ADAMW, factor=0.37):
    params = [master.clone() for master in flats.views("master")]
    twin = torch.optim.Adam(
        params,
        options.lr,
        (options.beta1, options.beta2),
        options.eps,
        options.weight_decay,
        maximize=options.maximize,
        decoupled_weight_decay=options.decoupled,
        foreach=False,
    )
    counts = torch.zeros(len(params))
    for step in range(4):
        flats.grad.copy_(flats.grad.roll(1))
        used = (torch.arange(len(params)) + step) % 3 != 0
        for param, grad, is_used in zip(params, flats.views("grad"), used, strict=True):
            param.grad = grad.float() * factor if is_used else None
        twin.step()
        before = flats.grad.clone()
        flats.step(chosen, counts.add_(used) * used, factor, options)
        assert torch.equal(flats.grad, before)
    torch.testing.assert_close(flats.views("master"), params, rtol=1e-6, atol=1e-6)
    for name in ("exp_avg", "exp_avg_sq"):
        torch.testing.assert_close(flats.views(name), [twin.state[p][name] for p in params], rtol=1e-6, atol=1e-6)
    for master, weight in zip(flats.views("master"), flats.views("weight"), strict=True):
        assert torch.equal(weight, master.to(weight.dtype))


@pytest.mark.parametrize(("grad", "weight"), list(itertools.product(DTYPES, repeat=2)))
def test_each_piece_follows_torch_with_its_own_step_count(chosen, device, grad, weight):
    check_against_torch(chosen, Flats(device, grad, weight))


@pytest.mark.parametrize(
    "changes", [{"decoupled": False}, {"weight_decay": 0.0}, {"maximize": True, "decoupled": False}, {"beta1": 0.0}]
)
def test_options(chosen, device, changes):
    check_against_torch(chosen, Flats(device), ADAMW._replace(**changes))


def test_written_weights_are_taken_and_the_others_keep_their_digits(chosen, device):
    stepped, taken, expected = (Flats(device) for _ in range(3))
    for flats in (stepped, taken, expected):
        for weight in flats.views("weight"):
            weight[::3] = 50
    for master in expected.views("master"):
        master[::3] = 50
    chosen.take_written(table_of(taken.pieces), [taken.master], [taken.weight])
    assert torch.equal(taken.master, expected.master)
    stepped.step(chosen)
    expected.step(chosen, take_written=False)
    assert torch.equal(stepped.master, expected.master) and torch.equal(stepped.weight, expected.weight)
