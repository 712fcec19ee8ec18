"""The fused update, against torch's own Adam."""

import dataclasses
import itertools
import math

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from deepspeed_ext.ops import adam, kernels, self_check
from deepspeed_ext.ops.adam import AdamOptions, Piece, moments_like, table_of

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


@pytest.mark.parametrize("gaps", [(0, 0, 0), (1, 0, 0), (0, 1, 0), (0, 0, 1)])
def test_a_thousand_pieces_side_by_side_or_apart(chosen, device, gaps):
    check_against_torch(chosen, Flats(device, sizes=[number % 37 for number in range(1000)], gaps=gaps))


def test_what_lies_between_the_pieces_and_in_skipped_ones_is_untouched(chosen, device):
    flats, before = (Flats(device, gaps=(5, 3, 1)) for _ in range(2))
    flats.weight[-100:] = before.weight[-100:] = 9
    steps = [int(size < 70000) for size in SIZES]
    flats.step(chosen, steps)
    for name in ("master", "exp_avg", "exp_avg_sq", "weight"):
        for view, old, step in zip(flats.views(name), before.views(name), steps, strict=True):
            if step:
                view.copy_(old)
        assert torch.equal(getattr(flats, name), getattr(before, name))


def test_large_pieces_in_batches_and_threads(chosen, device, monkeypatch):
    monkeypatch.setattr(adam, "_BATCH", 5000)
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        check_against_torch(chosen, Flats(device, sizes=[100001, 3, 70000]))
    finally:
        torch.set_num_threads(threads)


def test_without_bias_correction_and_with_the_factor_in_a_tensor(chosen, device):
    flats = Flats(device, gaps=(0, 0, 0))
    grad = flats.grad.double() / 4
    expected = flats.master.double() * (1 - 0.01 * 0.1) - 0.01 * 0.1 * grad / (0.1 * grad.abs() + 1e-8)
    flats.step(chosen, 5, torch.tensor(0.25, device=device), ADAMW._replace(bias_correction=False))
    torch.testing.assert_close(flats.master, expected.float())


@pytest.mark.parametrize("weight", ["absent", "the master", "the gradient"])
def test_the_weight_may_be_absent_or_share_memory(chosen, device, weight):
    flats, expected = (Flats(device, gaps=(0, 0, 0)) for _ in range(2))
    expected.step(chosen)
    if weight == "absent":
        flats.pieces = [piece._replace(weight=adam.ABSENT) for piece in flats.pieces]
    else:
        flats.weight = flats.master if weight == "the master" else flats.grad
    flats.step(chosen, take_written=weight != "the gradient")
    torch.testing.assert_close(flats.master, expected.master, rtol=0, atol=1e-7)
    assert weight != "the gradient" or torch.equal(flats.grad, expected.weight)


def test_one_tensor_for_each_parameter_strided_and_of_mixed_dtypes(chosen, device):
    generator = torch.Generator().manual_seed(0)
    weights = [torch.randn(5, 9, generator=generator).to(device, dtype).t().requires_grad_() for dtype in DTYPES]
    masters, params = ([weight.detach().to(torch.float32, copy=True) for weight in weights] for _ in range(2))
    grads = [torch.randn(9, 5, generator=generator).to(device, dtype) for dtype in reversed(DTYPES)]
    moments = [[torch.zeros_like(master) for master in masters] for _ in range(2)]
    table = table_of(Piece(45, number, 0, number, 0, number, 0) for number in range(3))
    chosen.adam(table, torch.ones(3), masters, *moments, grads, weights, 1.0, ADAMW)
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad.float()
    torch.optim.AdamW(params, 0.01, (0.9, 0.99), weight_decay=0.1).step()
    torch.testing.assert_close(masters, params)
    assert all(w.is_leaf and torch.equal(w, m.to(w.dtype)) for w, m in zip(weights, masters, strict=True))


def test_a_master_beyond_fp16_is_no_write_but_a_nan_is(chosen, device):
    master = torch.tensor([1e6, 1e-10, -1e-10, 1.0] * 5, device=device)
    weight, expected = master.half(), master.clone()
    weight[3::4] = expected[3::4] = math.nan
    chosen.take_written(table_of([Piece(20, 0, 0, weight=0)]), [master], [weight])
    torch.testing.assert_close(master, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "change",
    [{"numel": 10**6}, {"numel": -1}, {"master": 1}, {"grad": -1}, {"weight_offset": -1}, {"grad_offset": 2**63 - 1}],
)
def test_a_bad_table_raises_before_any_write(device, change):
    flats = Flats(device)
    before = flats.master.clone()
    flats.pieces[-2] = flats.pieces[-2]._replace(**change)
    with pytest.raises(RuntimeError, match="a piece"):
        flats.step(kernels.kernels_for(device, "native"))
    assert torch.equal(flats.master, before)


def test_the_self_check_notices_a_wrong_update(device):
    native = kernels.kernels_for(device, "native")
    wrong = dataclasses.replace(native, adam=lambda *arguments: native.adam(*arguments, take_written=False))
    assert "adam" in self_check.find_difference(wrong, device)


def test_large_moments_start_elsewhere_in_their_pages():
    master = torch.ones(1 << 20)
    moments = moments_like(master)
    assert all(moment.shape == master.shape and not moment.any() for moment in moments)
    assert len({(tensor.data_ptr() - master.data_ptr()) % 4096 // 1024 for tensor in (master, *moments)}) == 3


def test_a_moment_frees_its_memory_when_a_swapper_takes_its_data():
    for moment in moments_like(torch.ones(1 << 20)):
        storage = StorageWeakRef(moment.untyped_storage())
        moment.data = torch.empty(0)
        assert storage.expired()
