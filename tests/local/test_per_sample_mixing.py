"""Per-sample results are right or refused, whatever an operation does to the rows or to a weight."""

import ctypes
import random

import pytest
import torch
import torch.nn.functional as F
from test_per_sample_layers import B, Net, check, gradients, linear, per_sample, squares
from torch.utils.checkpoint import checkpoint

from deepspeed_ext.errors import UnsupportedError

PERM = torch.tensor([2, 0, 3, 1])


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def put(h, index, values):
    h = h.clone()
    h[index] = values
    return h


def routed(h, back):
    """Tokens go to two experts, and their results come `back` to some places."""
    tokens = h.reshape(-1, 4)
    out = torch.zeros_like(tokens)
    for chosen in (tokens[:, 0] > 0, tokens[:, 0] <= 0):
        (places,) = chosen.nonzero(as_tuple=True)
        out.index_add_(0, back(places), tokens[places].tanh() * tokens[places, 1, None])
    return out.view_as(h)


def sorted_and_back(h):
    tokens = h.reshape(-1, 4)
    order = tokens[:, 0].argsort()
    return tokens[order].tanh()[order.argsort()].view_as(h)


KEEP_ROWS_APART = {
    "routed": lambda h: routed(h, lambda places: places),
    "sorted and back": sorted_and_back,
    "permuted and back": lambda h: h[PERM].tanh()[PERM.argsort()],
    "one by one": lambda h: torch.stack([row.tanh() for row in h]),
    "in two halves": lambda h: torch.cat([h[:2].sin(), h[2:].cos()]),
    "masked": lambda h: put(h, h > 0, h[h > 0].square()),
    "vmap": lambda h: torch.vmap(lambda row: row @ row)(h),
    "flipped twice": lambda h: h.flip(0).exp().flip(0),
}
MIX_ROWS = {
    "cat": lambda h: torch.cat([h, h[PERM]], 1).view(B, 2, 4, 4).sum(1),
    "cat, then a product": lambda h: torch.cat([h, h[PERM]], 2) @ torch.ones(8, 4),
    "stack": lambda h: torch.stack([h, h.flip(0)]).prod(0),
    "roll": lambda h: h * h.roll(1, 0),
    "slices": lambda h: put(h, slice(1, None), h[1:] + h[:-1]),
    "a row": lambda h: h + h[0],
    "where": lambda h: torch.where(h > 0, h, h[PERM]).cumsum(2),
    "routed astray": lambda h: h + routed(h, lambda places: (places + 4) % 16),
    "vmap over columns": lambda h: h + torch.vmap(lambda column: column.softmax(0), 1, 1)(h),
    "vmap with a closure": lambda h: torch.vmap(lambda row: (row * h).sum(0))(h),
    "renorm": lambda h: h.renorm(2, 1, 0.1),
    "sparse": lambda h: h + h.to_sparse().to_dense().flip(0),
    "as_strided": lambda h: h + h.as_strided(h.shape, (8, 4, 1)),
    "attention": lambda h: F.scaled_dot_product_attention(h, h[PERM], h),
    "bmm": lambda h: h @ h[PERM],
}


def sandwich(between):
    net = Net(lambda net, x: net.last(between(net.first(x))), first=linear(), last=linear())
    return net, squares(net, torch.randn(B, 4, 4))


def is_right_or_refused(model, losses, names=None):
    """Returns the names that were refused."""
    each = [gradients(model, losses()[i]) for i in range(B)]
    with per_sample(model) as samples:
        gradients(model, losses().sum())
    refused = []
    for name in names or each[0]:
        try:
            (norms,) = samples.norms(name).values()
        except UnsupportedError:
            refused.append(name)
        else:
            expected = torch.stack([grads[name].norm() for grads in each])
            torch.testing.assert_close(norms, expected, rtol=2e-3, atol=1e-4 * max(expected.max().item(), 1))
    return refused


@pytest.mark.parametrize("name", KEEP_ROWS_APART)
def test_rows_that_come_back_to_their_places(name):
    check(*sandwich(KEEP_ROWS_APART[name]))


@pytest.mark.parametrize("name", MIX_ROWS)
def test_rows_that_are_mixed(name):
    assert "first.weight" in is_right_or_refused(*sandwich(MIX_ROWS[name]))


def forms(h, other):
    for dim in range(3):
        yield from [(h, dim), (h, [dim]), (h, 2, dim), (h, other, dim), ([h, other], dim), (h, dim, (dim + 1) % 3)]
        yield from [(h, dim, PERM), (h, dim, PERM, other), (h, dim, PERM.expand(4, 4, 4)), (h, 2, dim, 0.5)]
        yield h, dim, PERM.view(4, 1, 1).expand(4, 4, 4), other
    yield from [(h,), (h, other), (h, other, other), (h, 2), (h, (2, 2))]


def test_torchs_operators_in_between():
    """Whatever each takes among a few forms of call, given the rows alone or with permuted ones."""
    functions = torch.overrides.get_overridable_functions()
    functions = [f for space in (torch, F, torch.linalg, torch.fft, torch.special) for f in functions[space]]
    unfit = "rand drop bern poisson multinomial normal gumbel rrelu empty fractional quant fbgemm cudnn miopen _copy"
    unfit += " batch_norm instance_norm unpool ctc embedding_bag lstm gru rnn sym_ ldl lu_ stft segment native"
    functions = [f for f in functions if not any(word in f.__name__ for word in unfit.split())]
    draw, outcomes = random.Random(0), []

    def between(function, number, permutes, h):
        result = function(*list(forms(h, h[PERM] if permutes else h.cos()))[number])
        result = result[0] if isinstance(result, tuple | list) else result
        flat = (result.abs() if result.is_complex() else result).reshape(-1)
        assert flat.requires_grad and flat.isfinite().all()
        return h + (result if result.shape == h.shape else flat.repeat(64)[:64].view_as(h)).real

    for function in sorted(set(functions), key=lambda f: (f.__name__, str(f.__module__))):
        for number in draw.sample(range(38), 38):
            permutes = draw.random() < 0.5
            model, losses = sandwich(lambda h, f=function, n=number, p=permutes: between(f, n, p, h))
            try:
                assert all(grad.isfinite().all() for grad in gradients(model, losses().sum()).values())
            except Exception:
                continue
            try:
                outcomes.append(bool(is_right_or_refused(model, losses, ["first.weight"])))
            except AssertionError as error:
                pytest.fail(f"{function.__name__}, form {number}, {permutes=}: {error}")
            break
    assert outcomes.count(True) > 60 and outcomes.count(False) > 120


def hooked(tensor, hook):
    tensor.register_hook(hook)
    return tensor


def changed_through_a_view(weight, view_changes):
    copy = weight.clone()
    view = copy.view(-1)
    (view if view_changes else copy).mul_(torch.arange(16.0).view_as(view if view_changes else copy))
    return copy if view_changes else view.view(4, 4)


@pytest.mark.parametrize(
    "use",
    [
        lambda w, x: torch.view_as_real(torch.view_as_complex(w.view(4, 2, 2)) * (1 + 2j)).flatten(1) * x,
        lambda w, x: (torch.fft.fft(x) * w).imag,
        lambda w, x: x @ hooked(w * 2, lambda grad: grad.tril()),
        lambda w, x: x @ changed_through_a_view(w, True),
        lambda w, x: x @ changed_through_a_view(w, False),
    ],
)
def test_unusual_ways_from_a_weight(use):
    net = Net(lambda net, x: net.last(use(net.w, x)), w=torch.randn(4, 4), last=linear())
    assert set(is_right_or_refused(net, squares(net, torch.randn(B, 4, 4)))) <= {"w"}


def test_a_hook_on_a_weight_is_refused_only_if_it_changes_the_gradient():
    model, losses = sandwich(torch.tanh)
    model.first.weight.register_hook(lambda grad: grad.tril())
    model.last.weight.register_hook(lambda grad: grad.clone())
    assert is_right_or_refused(model, losses) == ["first.weight"]


def test_one_input_that_enters_a_reentrant_checkpoint_twice():
    net = Net(lambda net, x: checkpoint(net.layer, x, use_reentrant=True), layer=linear())
    x = torch.randn(B, 4, requires_grad=True)
    with per_sample(net) as samples:
        (net(x).sum() + 3 * net(x).sum()).backward()
    first, second = samples.global_norm().chunk(2)
    torch.testing.assert_close(first, 2 * (x.detach().square().sum(1) + 1).sqrt())
    torch.testing.assert_close(second, 3 * first)


class ThroughPointers(torch.autograd.Function):
    """Stands for a Triton kernel."""

    @staticmethod
    def forward(ctx, x, weight):
        rows = x.view(-1, 4)
        out = torch.empty(rows.shape)
        ctypes.memmove(out.data_ptr(), rows.data_ptr(), 4 * rows.numel())
        return out.view(x.shape)

    @staticmethod
    def backward(ctx, grad):
        return grad, torch.ones(4)


def test_a_kernel_that_fills_an_empty_tensor_affects_only_its_own_weight():
    net = Net(lambda net, x: net.last(ThroughPointers.apply(net.first(x), net.w)), first=linear(), last=linear())
    net.w = torch.nn.Parameter(torch.ones(4))
    assert is_right_or_refused(net, squares(net, torch.randn(B, 3, 4))) == ["w"]
