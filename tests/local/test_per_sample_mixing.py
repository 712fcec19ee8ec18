"""Per-sample results are right or refused, whatever an operation does to the rows or to a weight."""

import ctypes
import functools
import itertools
import random
from types import SimpleNamespace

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
    "bags": lambda h: torch.embedding_bag(h.flatten(1), PERM.repeat(2), torch.arange(0, 8, 2))[0].view_as(h),
    "after a like call that does not": lambda h: h + h.mean(dim=1, keepdim=True) + h.mean(dim=0, keepdim=True),
    "after the same call on other rows": lambda h: (h + h) + (h + h.transpose(0, 1)),
}


def sandwich(between, shape=(B, 4, 4)):
    net = Net(lambda net, x: net.last(between(net.first(x))), first=linear(), last=linear())
    return net, squares(net, torch.randn(shape))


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


MIX_AT_THE_END = {
    "added by an index": lambda h: h.index_add(0, PERM, h),
    "put by an index": lambda h: h.index_put((PERM,), h, accumulate=True),
    "scattered": lambda h: h.scatter_add(0, PERM[:, None].expand(4, 4), h),
    "attention over the batch": lambda h: (h @ h.T).softmax(1) @ h,
    "times itself": lambda h: h @ h,
    "a running sum": lambda h: h.cumsum(0),
    "a graph's neighbours": lambda h: torch.ones(B, B).tril() @ h,
    "reordered": lambda h: h[PERM],
    "bags of rows": lambda h: F.embedding_bag(torch.stack([PERM, PERM.flip(0)], 1), h),
    "bags that each row picks": lambda h: F.embedding_bag(input=h.topk(2).indices, weight=h),
}


@pytest.mark.parametrize("wrap", [lambda h: h, lambda h: {"logits": (h,)}, lambda h: SimpleNamespace(logits=[h])])
@pytest.mark.parametrize("name", MIX_AT_THE_END)
def test_rows_that_are_mixed_after_the_last_weight(name, wrap):
    outputs = []
    net = Net(lambda net, x: outputs.append(MIX_AT_THE_END[name](net.first(x))) or wrap(outputs[0]), first=linear())
    with per_sample(net) as samples:
        net(torch.randn(B, 4))
        outputs[0].square().sum().backward()
    with pytest.raises(UnsupportedError, match="depend on each other"):
        samples.global_norm()


@pytest.mark.parametrize("is_inside", [False, True])
def test_a_contrastive_loss_gives_each_sample_what_flows_through_its_row(is_inside):
    def loss_of(logits):
        return F.cross_entropy(logits, torch.arange(B)) + F.cross_entropy(logits.T, torch.arange(B))

    def forward(net, x):
        (h := net.first(x)).retain_grad()
        logits = (h @ h.tanh().t() * 2).t()
        return h, logits, loss_of(logits) if is_inside else None

    net, x = Net(forward, first=linear()), torch.randn(B, 4)
    with per_sample(net) as samples:
        h, logits, loss = net(x)
        (loss if is_inside else loss_of(logits)).backward()
    torch.testing.assert_close(samples.norms()["first.weight"], h.grad.norm(dim=1) * x.norm(dim=1))


def forms(h, other):
    index = PERM.view(4, *[1] * (h.ndim - 1)).expand(h.shape)
    for dim in (0, 1, -1):
        yield from [(h, dim), (h, [dim]), (h, 2, dim), (h, other, dim), ([h, other], dim), (h, dim, (dim + 1) % h.ndim)]
        yield from [(h, dim, PERM), (h, dim, PERM, other), (h, dim, PERM.expand(h.shape)), (h, 2, dim, 0.5)]
        yield from [(h, dim, index, other), (h, dim, index, other, "sum"), (h, dim, PERM, other, "mean")]
    yield from [(h,), (h, other), (h, other, other), (h, 2), (h, (2, 2)), (h, (PERM,), other, True), (PERM, h)]


OTHERS = {"itself": lambda h: h, "its like": torch.cos, "permuted": lambda h: h[PERM], "transposed": lambda h: h.mT}


def calls_of_operators(shape, most):
    """Whatever each takes among a few forms of call. They return real tensors with finite gradients."""
    functions = torch.overrides.get_overridable_functions()
    functions = [f for space in (torch, F, torch.linalg, torch.fft, torch.special) for f in functions[space]]
    unfit = "rand drop bern poisson multinomial normal gumbel rrelu empty fractional quant fbgemm cudnn miopen"
    unfit += " batch_norm instance_norm unpool ctc embedding_bag lstm gru rnn sym_ ldl lu_"
    functions = [f for f in functions if not any(w in f.__name__ for w in f"{unfit} stft segment native".split())]
    functions = [f for f in functions if not f.__name__.endswith("_copy") or f is torch.index_copy]
    draw, h = random.Random(len(shape)), torch.randn(shape, requires_grad=True)
    count = len(list(forms(h, h)))

    def call(function, number, other, h):
        result = function(*list(forms(h, OTHERS[other](h)))[number])
        result = result[0] if isinstance(result, tuple | list) else result
        return (result.abs() if result.is_complex() else result).float()

    for function in sorted(set(functions), key=lambda f: (f.__name__, str(f.__module__))):
        left = most
        for number in draw.sample(range(count), count):
            run = functools.partial(call, function, number, draw.choice(list(OTHERS)))
            try:
                result = run(h * 1)
                assert result.numel() and result.isfinite().all()
                assert torch.autograd.grad(result.square().sum(), h)[0].isfinite().all()
            except Exception:
                continue
            yield run
            if not (left := left - 1):
                break


def outcome_in_between(run, shape):
    def between(h):
        result = run(h)
        return h + (result if result.shape == h.shape else result.reshape(-1).repeat(64)[: h.numel()].view_as(h))

    model, losses = sandwich(between, shape)
    if not all(grad.isfinite().all() for grad in gradients(model, losses().sum()).values()):
        return None
    return bool(is_right_or_refused(model, losses, ["first.weight"]))


def outcome_at_the_end(run, shape):
    """No element of the output may come from two samples, unless that is one number or one for each pair."""
    net, x = Net(lambda net, x: run(net.first(x)), first=linear()), torch.randn(shape)
    h = net.first(x).detach().requires_grad_()
    with per_sample(net) as samples:
        net(x).square().sum().backward()
    try:
        norms = samples.norms("first.bias")["first.bias"]
    except UnsupportedError:
        return True
    (grad,) = torch.autograd.grad((output := run(h * 1)).square().sum(), h)
    if not grad.isfinite().all():
        return None
    torch.testing.assert_close(norms, grad.reshape(B, -1, 4).sum(1).norm(dim=1), rtol=2e-3, atol=1e-4)
    moves = (torch.arange(B).view(B, *[1] * (h.ndim - 1)) == sample for sample in range(B))
    moved = [~torch.isclose(run(h + 0.1 * move * torch.randn(shape)), output, 1e-5, 1e-5, True) for move in moves]
    is_pairwise = sum(moved).max() == 2 and all((a & b).any() for a, b in itertools.combinations(moved, 2))
    assert sum(moved).max() <= 1 or output.numel() == 1 or is_pairwise
    return False


@pytest.mark.parametrize(
    ("shape", "outcome", "most"),
    [
        ((B, 4, 4), outcome_in_between, 1),
        ((B, 4), outcome_at_the_end, 1),
        *(
            pytest.param(shape, outcome, 8, marks=pytest.mark.slow)
            for shape in [(B, 4), (B, 4, 4)]
            for outcome in (outcome_in_between, outcome_at_the_end)
        ),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_torchs_operators(shape, outcome, most):
    outcomes, wrong = [], []
    for run in calls_of_operators(shape, most):
        try:
            outcomes.append(outcome(run, shape))
        except AssertionError as error:
            wrong.append(f"{run.args[0].__name__}, form {run.args[1]}, {run.args[2]}: {error}"[:150])
        except torch.linalg.LinAlgError:  # it took the trial's matrix, and not this one
            continue
    assert not wrong, "\n".join(wrong)
    assert outcomes.count(True) > 30 and outcomes.count(False) > 120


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
