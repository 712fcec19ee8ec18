"""Models and backward passes that plain PyTorch accepts."""

import contextlib
import dataclasses
import functools

import deepspeed
import pytest
import torch
from harness import DEVICE, STAGES, Block, Net, Setup, assert_close, batch, is_whole, rank, sgd, train
from small_model import LOSSES, Small, penalty, plain
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

from deepspeed_ext import DeepSpeedExtError

pytestmark = pytest.mark.ranks(2)


class Model(nn.Module):
    """`parts` are its modules and parameters, and `run(self, data)` its forward."""

    def __init__(self, run, **parts):
        super().__init__()
        self.run = run
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, data):
        return self.run(self, data).square().mean()


def twice_in_reentrant_checkpoints():
    def run(self, data):
        x = checkpoint(self.block, self.first(data.randn(2, 7)), use_reentrant=True)
        return checkpoint(self.block, x, use_reentrant=True)

    return Model(run, first=nn.Linear(7, 7), block=Block(7))


def frozen_inside_checkpoints():
    def run(self, data):
        x = self.first(data.randn(2, 7))
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False)
        return x

    blocks = nn.ModuleList(Block(7).requires_grad_(False) for _ in range(2))
    blocks[1].up.requires_grad_(True)
    return Model(run, first=nn.Linear(7, 7), blocks=blocks)


def strided_parameters():
    def run(self, data):
        return self.pointwise(self.conv(data.randn(2, 3, 5, 5))).flatten(1) @ self.transposed

    convs = {"conv": nn.Conv2d(3, 4, 3), "pointwise": nn.Conv2d(4, 2, 1)}
    return Model(run, transposed=nn.Parameter(torch.randn(5, 18).t()), **convs).to(memory_format=torch.channels_last)


def sparse_embedding_on_one_rank():
    def run(self, data):
        tokens = torch.tensor([1, 4 + data.number % 3, 1], device=DEVICE)
        return self.out(self.embed(tokens) if data.rank == 0 else data.randn(3, 5))

    return Model(run, embed=nn.Embedding(9, 5, sparse=True), out=nn.Linear(5, 3))


def leaf_whose_input_needs_no_gradient():
    model = Model(lambda self, data: self.out(self.block(data.randn(2, 7))), block=Block(7), out=nn.Linear(7, 3))
    deepspeed.utils.set_z3_leaf_modules(model, [Block])
    return model


def weights_used_by_another_module():
    def run(self, data):
        x = torch.relu_(self.first(data.randn(2, 4, 8)))
        return self.attention(x, x, x)[0] @ self.first.weight * self.gain.weight

    parts = {"attention": nn.MultiheadAttention(8, 2, batch_first=True), "gain": nn.LayerNorm(8, bias=False)}
    return Model(run, first=nn.Linear(8, 8), **parts)


def gradients_that_share_memory():
    def run(self, data):
        return (self.a.view(12) + self.b.view(12)) * data.randn(12)

    return Model(run, a=nn.Parameter(torch.randn(3, 4)), b=nn.Parameter(torch.randn(4, 3)))


class ReturnsItsBias(nn.Linear):
    def forward(self, x):
        return x @ self.weight.t(), self.bias


def returned_parameter():
    return Model(lambda self, data: torch.mul(*self.layer(data.randn(2, 4))), layer=ReturnsItsBias(4, 12))


MODELS = [
    twice_in_reentrant_checkpoints,
    frozen_inside_checkpoints,
    strided_parameters,
    sparse_embedding_on_one_rank,
    leaf_whose_input_needs_no_gradient,
    weights_used_by_another_module,
    gradients_that_share_memory,
    returned_parameter,
]


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("make_model", MODELS)
def test_training_matches_the_twin(stage, make_model):
    is_rank_dependent = make_model is sparse_embedding_on_one_rank
    setup = Setup(stage, gas=2, clip=1.0, persist_below=100 if is_rank_dependent else 0)
    zero = {"stage3_max_reuse_distance": 0}
    setup.twin(make_model).train(3).assert_weights(train(setup.engine(make_model, zero=zero), 3))


def test_stage_0_keeps_the_memory_format():
    setup, fused = Setup(0), functools.partial(torch.optim.Adam, lr=1e-2, eps=1e-2, fused=True)
    engine = train(setup.engine(strided_parameters, fused), 2)
    assert engine.module.conv.weight.is_contiguous(memory_format=torch.channels_last)
    setup.twin(strided_parameters, functools.partial(fused, fused=False)).train(2).assert_weights(engine)


def test_sparse_adam_gets_sparse_gradients():
    def make_model():
        return Model(
            lambda self, data: self.embed(torch.tensor([data.rank], device=DEVICE)),
            embed=nn.Embedding(9, 5, sparse=True),
        )

    engine = Setup(0, clip=1.0).engine(make_model, lambda params: torch.optim.SparseAdam(list(params)))
    before = engine.module.embed.weight.clone()
    moved = (train(engine, 2).module.embed.weight != before).any(dim=1)
    assert moved.tolist() == [row < torch.distributed.get_world_size() for row in range(9)]


def test_float64_on_stage_0():
    def make_model():
        return Model(lambda self, data: self.layer(data.randn(2, 4).to(self.layer.bias.dtype)), layer=nn.Linear(4, 3))

    setup = Setup(0, gas=2)
    setup.twin(make_model).train(2).assert_weights(
        train(setup.engine(lambda: make_model().double(), ext={"kernels": None}), 2)
    )


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("direct", [False, True])
def test_retain_graph_and_a_second_backward(stage, direct):
    setup = Setup(stage, persist_below=0)
    engine, twin = setup.engine(), setup.twin()
    for number in range(3):
        loss = engine(batch(number))
        backward = torch.Tensor.backward if direct else engine.backward
        backward(loss, retain_graph=True)
        backward(loss * 2)
        twin.backward(number, divisor=1 / 3)
        twin.assert_grads(engine.grads.items())
        engine.step()
        twin.step()
    twin.assert_weights(engine)


@pytest.mark.parametrize("stage", STAGES)
def test_two_forwards_and_one_backward(stage):
    setup = Setup(stage, persist_below=0)
    engine, twin = setup.engine(), setup.twin()
    for number in range(0, 6, 2):
        engine.backward(engine(batch(number)) + engine(batch(number + 1)))
        engine.step()
        twin.backward(number)
        twin.backward(number + 1)
        twin.step()
    twin.assert_weights(engine)


def with_gradient_penalty(model, data):
    x = data.randn(2, 5, 7).requires_grad_()
    loss = model(data, x)
    (slope,) = torch.autograd.grad(loss, x, create_graph=True)
    return loss + 30 * slope.square().sum()


@pytest.mark.parametrize("stage", STAGES)
def test_autograd_grad_through_the_engine_and_a_gradient_penalty(stage):
    setup = Setup(stage, gas=2, persist_below=0)
    engine, twin = setup.engine(), setup.twin()
    for number in range(4):
        x = batch(50).randn(2, 5, 7).requires_grad_()
        slopes = [{"x": torch.autograd.grad(model(batch(50), x), x)[0]} for model in (engine, twin.model)]
        assert_close(*slopes)
        engine.backward(with_gradient_penalty(engine, batch(number)))
        twin.backward(number, loss_of=with_gradient_penalty)
        twin.assert_grads(engine.grads.items())
        engine.step()
        if number % 2:
            assert stage < 3 or not any(map(is_whole, engine.parameters()))
            twin.step()
    twin.assert_weights(engine)


def test_stage_3_holds_one_block_at_a_time():
    zero = {"stage3_max_reuse_distance": 0, "stage3_prefetch_bucket_size": 0}
    for reentrant in (None, True, False):
        engine, whole = Setup(3, persist_below=0).engine(functools.partial(Net, reentrant), zero=zero), []
        for param in engine.module.blocks.parameters():
            param.register_hook(lambda _, e=engine, w=whole: w.append(sum(map(is_whole, e.module.blocks.parameters()))))
        train(engine, 3)
        assert max(whole) == len(list(engine.module.blocks[0].parameters())), rank()


def test_complex_parameters_are_refused_by_name():
    with pytest.raises(DeepSpeedExtError, match="weight is complex"):
        Setup(0).engine(lambda: nn.Linear(2, 2, dtype=torch.complex64), sgd)


def test_stage_3_takes_a_penalty_in_a_second_backward():
    setup = Setup(3)
    engine, twin = setup.engine(Small), setup.twin(Small)
    later = penalty(engine, batch(0))
    engine.backward(plain(engine, batch(0)))
    engine.backward(later)
    twin.backward(0, loss_of=LOSSES["penalised"])
    twin.assert_grads(engine.grads.items())


@dataclasses.dataclass
class Box:
    value: torch.Tensor


class Secretive(nn.Module):
    def __init__(self, way):
        super().__init__()
        self.way, self.weight = way, nn.Parameter(torch.randn(6, 6))

    def forward(self, x):
        self.aux = x @ self.weight
        return {"box": Box(self.aux), "box in a tuple": (Box(self.aux), 1), "nothing": None, "indices": x.argmax()}[
            self.way
        ]


class WithSecret(nn.Module):
    def __init__(self, way):
        super().__init__()
        self.first, self.secretive = nn.Linear(6, 6), Secretive(way)

    def forward(self, data):
        self.secretive(self.first(data.randn(2, 6)))
        return vars(self.secretive).pop("aux").square().mean()


@pytest.mark.parametrize("way", ["box", "box in a tuple", "nothing", "indices"])
def test_stage_3_modules_whose_results_leave_unseen(way):
    setup = Setup(3)
    engine, twin = setup.engine(lambda: WithSecret(way)), setup.twin(lambda: WithSecret(way))
    for number, loss in enumerate([engine(batch(0)), engine(batch(1))]):
        engine.backward(loss)
        twin.backward(number)
    twin.assert_grads(engine.grads.items())


class Products(nn.Module):
    """Linear layers of each kind, on inputs of each form."""

    def __init__(self):
        super().__init__()
        self.biased, self.plain = nn.Linear(6, 9), nn.Linear(9, 6, bias=False)
        self.frozen = nn.Linear(6, 6, bias=False).requires_grad_(False)
        self.storages = []

    def forward(self, x):
        self.feature = self.plain(self.biased(x).tanh())
        x = self.frozen(self.feature.clone().view(-1, 1, 6).transpose(0, 1)).view_as(x)  # with an odd stride
        self.storages += [StorageWeakRef(each.weight.untyped_storage()) for each in self.children()]
        return (x + self.frozen(self.feature)).relu_()


class Distilled(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.shape, self.first, self.layers = shape, nn.Linear(6, 6), nn.Sequential(Products(), Products(), Products())

    def forward(self, data):
        output = self.layers(self.first(data.randn(*self.shape)))
        features = [vars(layer).pop("feature") for layer in self.layers]
        return (features[1] if data.number % 4 == 3 else output).square().mean()  # which enters a block by a side door


@pytest.mark.parametrize(
    ("shape", "kernels", "has_mode"),
    [((4, 6), "native", False), ((2, 3, 6), "native", False), ((2, 3, 6), "torch", False), ((2, 3, 6), "native", True)],
)
def test_stage_3_releases_the_weights_that_linear_layers_save(shape, kernels, has_mode):
    setup, make_model = Setup(3), functools.partial(Distilled, shape)
    zero = {"stage3_max_reuse_distance": 0, "stage3_prefetch_bucket_size": 0}
    engine, twin = setup.engine(make_model, zero=zero, ext={"kernels": kernels}), setup.twin(make_model)
    for number in range(5):
        with torch.device("cpu") if has_mode else contextlib.nullcontext():
            loss = engine(batch(number))
        for _ in range(2):
            assert all(storage.expired() for layer in engine.module.layers for storage in layer.storages)
            engine.backward(loss, retain_graph=True)
            twin.backward(number)
        twin.assert_grads(engine.grads.items())
        engine.step()
        twin.step()
    twin.assert_weights(engine)


class ByAddress(torch.autograd.Function):
    """Its backward takes the weight's address, as a C++ extension or a compiled kernel does."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(weight)
        return x @ weight

    @staticmethod
    def backward(ctx, grad):
        (weight,) = ctx.saved_tensors
        assert torch._C.TensorBase.data_ptr(weight)
        return grad @ weight.t(), None


class WithKernel(Block):
    def forward(self, x):
        return super().forward(x) + ByAddress.apply(self.up(x), self.up.weight)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_kernel_gets_a_weight_that_a_linear_layer_has_used_too(is_frozen):
    def make_model():
        model = Net()
        model.blocks = nn.ModuleList(WithKernel(7).requires_grad_(not is_frozen) for _ in range(2))
        return model

    Setup(3).twin(make_model).train(3).assert_weights(train(Setup(3).engine(make_model), 3))


def test_stage_3_refuses_a_backward_through_a_weight_that_has_been_written_since():
    engine = Setup(3).engine(functools.partial(Distilled, (4, 6)))
    loss = engine(batch(0))
    with torch.no_grad():
        engine.module.layers[2].plain.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        engine.backward(loss)


def test_stage_3_gathers_between_a_submodules_forward_and_backward():
    def loss_of(model, data):
        return model.blocks[0].norm(data.randn(2, 7))[:, 0].square().mean()

    engine, twin = Setup(3).engine(), Setup(3).twin()
    loss = loss_of(engine.module, batch(0))
    with deepspeed.zero.GatheredParameters(list(engine.parameters())):
        pass  # leaves even the small parameters partitioned
    engine.backward(loss)
    twin.backward(0, loss_of=loss_of)
    twin.assert_grads(engine.grads.items())
