"""A partitioned weight acts as a whole one wherever the program uses it."""

import copy
import io

import deepspeed
import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from harness import (
    DEVICE,
    Net,
    Setup,
    Traffic,
    assert_close,
    assert_identical,
    assert_ours_ran,
    batch,
    from_all_ranks,
    initialize,
    other_start,
    rank,
    seeded,
    sgd,
    train,
    weights,
    world_size,
)
from language_models import llama, tokens
from nvme import Nvme
from torch import nn

import deepspeed_ext
from deepspeed_ext.errors import RankMismatchError, UnsupportedError

pytestmark = [pytest.mark.pairwise, pytest.mark.ranks(1, 2, 3)]
ON, OFF = {"gather_on_use": True}, {"gather_on_use": False}
SETUPS = [Setup(3), Setup(3, "bf16", gas=2, offload=True)]


def inner(model):
    return getattr(model, "module", model)


@pytest.fixture
def patched():
    deepspeed_ext.patch()
    yield
    deepspeed_ext.unpatch()


def zero_init():
    return deepspeed.zero.Init(config_dict_or_path=Setup(3).config(), dtype=torch.float32)


def test_what_needs_no_values_sends_nothing():
    model, plain = train(Setup(3).engine(), 1).module, Net()
    with Traffic() as traffic:
        state = model.to(DEVICE).float().state_dict()
        assert repr(model) == repr(plain)
        for param, expected in zip(model.parameters(), plain.parameters(), strict=True):
            param.data = param.data.contiguous()
            facts = [
                (p.shape, p.numel(), p.dim(), p.t().shape, p.detach().stride(), p.is_leaf) for p in (param, expected)
            ]
            assert facts[0] == facts[1] and isinstance(param, nn.Parameter) and param.to(param.dtype) is param
            assert not torch.zeros_like(param).any() and param.ds_numel == param.numel()
    assert traffic.calls == 0 and state["embed.weight"].shape == (11, 7)


class FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, weight):
        ctx.save_for_backward(hidden, weight)
        return sum((chunk @ weight.t()).square().sum() for chunk in hidden.chunk(2))

    @staticmethod
    def backward(ctx, grad):
        hidden, weight = ctx.saved_tensors
        logits = 2 * grad * (hidden @ weight.t())
        return logits @ weight, logits.T @ hidden


def inputs(model, data, *shape):
    return data.randn(*shape, dtype=inner(model).gain.dtype)


def hidden(model, data):
    return inner(model).blocks[0](inputs(model, data, 4, 7))


LOSSES = {
    "penalty": lambda model, data: model(data) + 0.1 * sum(p.float().pow(2).sum() for p in model.parameters()),
    "penalty first": lambda model, data: 0.1 * sum(p.abs().sum() for p in model.parameters()).float() + model(data),
    "head": lambda model, data: model(data) + (hidden(model, data) @ inner(model).head.weight.T).float().mean(),
    "fused": lambda model, data: model(data) + FusedLoss.apply(hidden(model, data), inner(model).head.weight) / 500,
    "one-hot": lambda model, data: model(data, inputs(model, data, 2, 5, 11) @ inner(model).embed.weight),
    "on one rank": lambda model, data: model(data) + (inner(model).unused.weight[1:].norm() if data.rank == 0 else 0),
}


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("setup", SETUPS, ids=str)
@pytest.mark.parametrize("direct", [False, True])
def test_a_weight_in_the_loss(loss, setup, direct):
    engine, twin = setup.engine(), setup.twin()
    for number in range(6):
        (torch.Tensor.backward if direct else engine.backward)(LOSSES[loss](engine, batch(number)))
        engine.step()
        twin.backward(number, loss_of=LOSSES[loss])
        if (number + 1) % setup.gas == 0:
            twin.step()
    twin.assert_weights(engine)
    assert_ours_ran(engine)


def test_a_penalty_and_its_backward_hold_two_weights_at_most():
    def count(*unused):
        counts.append(sum(p.zero_weight.whole is not None for p in engine.parameters() if not p.ds_persist))

    engine, counts, penalty = Setup(3).engine(), [], 0
    for param in filter(lambda param: param.requires_grad, engine.parameters()):
        param.register_hook(count)
        penalty = penalty + (param * param).sum() + param.abs().sum()
        count()
    engine.backward(penalty)
    assert max(counts) == 2


@torch.no_grad()
def write_in_many_ways(model):
    model.embed.weight[3].zero_()
    model.embed.weight.data[:, 1] += 0.5
    model.blocks[0].up.weight.mul_(0.5).add_(model.blocks[1].up.weight, alpha=0.25)
    model.blocks[0].down.weight.T[2:].clamp_(min=0)
    model.blocks[0].norm.weight.data.mul_(2)  # persistent
    model.frozen.weight.data = torch.eye(7, device=DEVICE, dtype=model.gain.dtype)
    model.frozen.bias.data += 1
    nn.init.constant_(model.blocks[1].up.bias, 0.25)
    torch._foreach_mul_([model.unused.weight, model.gain], 2.0)
    torch.neg(model.blocks[1].down.weight, out=model.blocks[1].down.weight)


@pytest.mark.parametrize(
    "write", [write_in_many_ways, lambda model: model.load_state_dict(seeded(other_start).state_dict())]
)
@pytest.mark.parametrize("where", ["device", "host", "secondary partition"])
def test_writes_reach_the_next_forward_and_the_update(write, where):
    setup, zero = Setup(3, offload=where == "host"), {"zero_hpz_partition_size": world_size()}
    engine, twin = setup.engine(zero=zero if where == "secondary partition" else {}), setup.twin()
    write(train(engine, 1).module)
    write(twin.train(1).model)
    twin.train(2, start=1).assert_weights(train(engine, 2, start=1))


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_weights_on_disk(shared_path, swapping):
    engine, twin = Nvme().engine(shared_path), Nvme().twin()
    for model in (train(engine, 1).module, twin.train(1).model):
        model.last.weight.data[5:].mul_(model.embed.weight.data.mean())
    twin.train(1).assert_weights(train(engine, 1))
    Nvme().assert_swapped(engine)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("others", ["train on", "wait"])
def test_a_write_on_one_rank_is_refused(others):
    engine = train(Setup(3).engine(), 1)
    if rank() == 0 or others == "train on":
        with pytest.raises(RankMismatchError, match=r"write to embed\.weight"):
            engine.module.embed.weight.data.zero_() if rank() == 0 else train(engine, 1)
    dist.barrier()
    engine.grads.discard()
    Setup(3).twin().train(2).assert_weights(train(engine, 1, start=1))


@pytest.mark.parametrize("readers", ["all", "one"])
def test_copies_an_average_and_torch_save(readers):
    engine, twin = Setup(3).engine(), Setup(3).twin()
    if readers == "all" or rank() == 0:
        averages = [[param.detach().clone() for param in model.parameters()] for model in (engine, twin.model)]
    train(engine, 2)
    twin.train(2)
    if readers == "all" or rank() == 0:
        for model, average in zip((engine, twin.model), averages, strict=True):
            torch._foreach_lerp_(average, [param.data for param in model.parameters()], 0.1)
        torch.testing.assert_close(*averages)
        reference, file = copy.deepcopy(engine.module), io.BytesIO()
        assert reference.head.weight is reference.embed.weight and type(reference.gain) is nn.Parameter
        torch.save(engine.module.state_dict(), file)
        file.seek(0)
        assert_close(torch.load(file, map_location=DEVICE), twin.model.state_dict())
        assert engine.module.unused.bias.tolist() == twin.model.unused.bias.tolist()
        assert repr(engine.module.unused.weight) == repr(twin.model.unused.weight)
    dist.barrier()
    train(engine, 1)
    if readers == "all" or rank() == 0:
        assert reference(batch(7)).item() == pytest.approx(twin.model(batch(7)).item(), rel=1e-5)


def with_adapter():
    return peft.get_peft_model(llama(), peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("savers", ["all", "one"])
def test_save_pretrained(savers, shared_path):
    def make_model():
        return llama(tie_word_embeddings=True)

    engine = Setup(3).engine(make_model)
    if savers == "all" or rank() == 0:
        engine.module.save_pretrained(shared_path)
    dist.barrier()
    assert_identical(
        transformers.LlamaForCausalLM.from_pretrained(shared_path).state_dict(), seeded(make_model).state_dict()
    )


@pytest.mark.ranks(2)
def test_saving_an_adapter_gathers_only_that_and_merging_is_right(shared_path):
    engine, plain = Setup(3).engine(with_adapter), seeded(with_adapter).to(DEVICE)
    with Traffic() as traffic:
        engine.module.save_pretrained(shared_path)
    assert traffic.elements <= 2 * sum(param.numel() for param in plain.parameters() if param.requires_grad)
    dist.barrier()
    assert_identical(peft.load_peft_weights(shared_path, "cpu"), peft.get_peft_model_state_dict(seeded(with_adapter)))
    merged, expected = engine.module.merge_and_unload(), plain.merge_and_unload()
    assert_close({name: value.clone() for name, value in merged.state_dict().items()}, expected.state_dict())
    torch.testing.assert_close(merged(tokens(batch(0))).logits, expected(tokens(batch(0))).logits)


class Initializing(Net):
    def __init__(self):
        super().__init__()
        generator = torch.Generator(DEVICE).manual_seed(1) if DEVICE.type == "cpu" else None
        for param in self.parameters():
            values = torch.arange(param.numel(), device=DEVICE).view(param.shape).sin() / 3
            param.data.copy_(values) if generator is None or param.dim() < 2 else nn.init.orthogonal_(
                param, 1, generator
            )


def by_dimension(params):
    params = list(params)
    return sgd(
        [{"params": [p for p in params if (p.dim() > 1) == decays], "weight_decay": decays / 2} for decays in (1, 0)]
    )


def test_a_constructor_under_zero_init_and_decay_by_dimension(patched):
    with zero_init():
        model = Initializing()
    engine = initialize(model=model, optimizer=by_dimension(model.parameters()), config=Setup(3).config())
    Setup(3).twin(Initializing, by_dimension).train(2).assert_weights(train(engine, 2))


@pytest.mark.ranks(2)
def test_ranks_with_different_seeds_get_the_first_ranks_draw(patched):
    with zero_init():
        layer = nn.Linear(6, 6)
    torch.manual_seed(rank())
    nn.init.orthogonal_(layer.weight)
    torch.testing.assert_close(layer.weight @ layer.weight.T, torch.eye(6, device=DEVICE))
    assert_identical(*from_all_ranks(layer.weight.detach().cpu().clone()))


@pytest.mark.ranks(2)
@pytest.mark.skipif(DEVICE.type == "sim", reason="`from_pretrained` does not know the simulated device")
def test_a_teacher_that_was_loaded_under_zero_init_and_has_no_engine(patched, shared_path):
    plain = seeded(llama)
    plain.save_pretrained(shared_path)
    dist.barrier()
    config = Setup(3).config()
    kept = transformers.integrations.HfDeepSpeedConfig(config)
    teacher = transformers.LlamaForCausalLM.from_pretrained(shared_path)
    del kept
    assert teacher.lm_head.weight.ds_status.name == "NOT_AVAILABLE"
    for is_used in (True, rank() == 1):
        with torch.inference_mode():
            if is_used:
                torch.testing.assert_close(teacher(tokens(batch(0))).logits, plain.to(DEVICE)(tokens(batch(0))).logits)
        dist.barrier()


@pytest.mark.parametrize("setup", SETUPS, ids=str)
def test_the_usual_workarounds_and_checkpoints_keep_working(setup, shared_path):
    engine = train(setup.engine(zero={"stage3_gather_16bit_weights_on_model_save": True}), 1)
    weight = engine.module.embed.weight
    assert weight.ds_status.name == "NOT_AVAILABLE"
    with deepspeed.zero.GatheredParameters(weight, modifier_rank=0):
        assert type(weight) is nn.Parameter
        weight.data[2] = 1 if rank() == 0 else 5
    assert weight[2].tolist() == [1] * 7
    engine.save_checkpoint(shared_path)
    engine.save_16bit_model(shared_path, "whole.bin")
    saved = weights(engine)
    assert_identical(torch.load(shared_path / "whole.bin")["embed.weight"].float().to(DEVICE), saved["embed.weight"])
    for loader in (setup.engine(stock=True), train(engine, 1)):
        loader.load_checkpoint(shared_path)
        assert_identical(weights(loader), saved)
    engine.destroy()
    assert_identical(weight.detach().float().clone(), saved["embed.weight"])


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("trainer", "evaluator"), [(ON, ON), (ON, OFF), (OFF, ON)], ids=["both", "first", "second"])
def test_an_evaluation_engine_on_the_same_model(trainer, evaluator):
    setup = Setup(3)
    engine, twin = train(setup.engine(ext=trainer), 1), setup.twin().train(1)
    second = initialize(model=engine.module, config=setup.config(ext=evaluator))
    for is_alive, settings in ((True, evaluator), (False, trainer)):
        with torch.no_grad():
            assert engine.module(batch(9)).item() == pytest.approx(twin.model(batch(9)).item(), rel=1e-5)
        train(engine, 1, start=2 - is_alive), twin.train(1, start=2 - is_alive)
        if settings is ON:
            assert_close(
                {name: param.detach().clone() for name, param in engine.module.named_parameters()}, twin.params
            )
        twin.assert_weights(engine)
        if is_alive:
            second.destroy()


def test_a_weight_is_replaced_by_a_view_of_itself():
    layer = Setup(3).engine(lambda: nn.Linear(5, 5)).module
    before = layer.weight.detach().clone()
    layer.weight.data = layer.weight.data.t()
    assert layer.weight.equal(before.t())


class OwnTeacher(Net):
    def forward(self, data):
        own = {param: param.data for param in self.parameters()}
        for param in own:
            param.data = param.data * 0.5
        with torch.no_grad():
            target = super().forward(data)
        for param, values in own.items():
            param.data = values
        return super().forward(data) * target


def test_a_swap_inside_forward_is_taken_back():
    Setup(3).twin(OwnTeacher).train(3).assert_weights(train(Setup(3).engine(OwnTeacher), 3))


def test_what_cannot_be_followed_gets_a_named_error():
    engine = Setup(3).engine()
    weight, before = engine.module.embed.weight, weights(engine)
    for attempt in (
        torch.no_grad()(weight.t_),
        lambda: weight.data.resize_(3),
        lambda: weight.data.__dlpack__(),
        lambda: setattr(weight, "data", torch.ones(3, device=DEVICE)),
    ):
        with pytest.raises(UnsupportedError, match=r"embed\.weight"):
            attempt()
    with pytest.raises(RuntimeError, match="data pointer"):
        torch._C.TensorBase.data_ptr(weight)  # as in a C++ extension
    with pytest.raises(RuntimeError, match="leaf Variable"):
        weight.add_(1)
    with pytest.raises(ValueError, match="read-only") if DEVICE.type == "cpu" else pytest.raises(TypeError):
        weight.detach().numpy()[0] = 0
    assert_identical(weights(engine), before)
    penalty = weight.square().sum()
    with torch.no_grad():
        weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch.autograd.grad(penalty, weight)


@pytest.mark.ranks(2)
def test_a_weight_that_is_read_in_a_block_and_needed_after_it():
    def loss_of(model, data):
        with deepspeed.zero.GatheredParameters(weight := inner(model).unused.weight):
            penalty = weight.pow(2).sum()
        return model(data) + penalty

    engine, twin = Setup(3).engine(), Setup(3).twin()
    engine.backward(loss_of(engine, batch(0)))
    twin.backward(0, loss_of=loss_of)
    twin.assert_grads(engine.grads.items())


@pytest.mark.ranks(2)
def test_turned_off_weights_are_empty_and_gradients_none():
    engine, twin = Setup(3).engine(ext=OFF), Setup(3).twin()
    engine.backward(engine(batch(0)))
    twin.backward(0)
    assert engine.module.embed.weight.shape == (0,) and engine.module.embed.weight.grad is None
    twin.assert_grads(engine.grads.items())
    engine.step(), twin.step()
    twin.train(3, start=1).assert_weights(train(engine, 3, start=1))
