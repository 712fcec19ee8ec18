"""What programs do to a ZeRO-3 model's modules and parameters, beside training them."""

import copy
import functools
import threading
import warnings

import deepspeed
import peft
import pytest
import torch
from deepspeed.runtime.zero.linear import zero3_linear_wrap
from harness import (
    Net,
    Setup,
    assert_close,
    assert_identical,
    batch,
    is_whole,
    master_weights,
    micro_step,
    rank,
    train,
    weights,
)
from language_models import llama, tokens
from torch import nn
from torch.utils.checkpoint import checkpoint

import deepspeed_ext
from deepspeed_ext import DeepSpeedExtError

pytestmark = pytest.mark.ranks(2)


def test_one_rank_prints_a_sample_while_all_is_gathered():
    setup = Setup(3)
    engine = setup.engine()
    for number in range(6):
        micro_step(engine, number)
        with deepspeed.zero.GatheredParameters(list(engine.parameters())), torch.set_grad_enabled(number % 2 == 0):
            sample = engine(batch(9)) if rank() == 0 else None
    twin = setup.twin().train(6)
    twin.assert_weights(engine)
    assert sample is None or sample.item() == pytest.approx(twin.model(batch(9)).item(), rel=1e-4)


def test_a_copy_of_the_gathered_model_is_a_plain_model():
    setup = Setup(3)
    engine = train(setup.engine(), 2)
    with deepspeed.zero.GatheredParameters(list(engine.parameters())):
        copied = copy.deepcopy(engine.module)
    if rank() == 0:
        copied(batch(9)).backward()
        twin = setup.twin().train(2)
        twin.backward(9, ranks=[0])
        assert_close({"g": copied.embed.weight.grad}, {"g": twin.grad("embed.weight")})
    setup.twin().train(3).assert_weights(train(engine, 1, start=2))


def test_adalora_registers_external_parameters_in_forward(monkeypatch):
    def make_model():
        config = peft.AdaLoraConfig(init_r=3, target_r=2, total_step=9, target_modules=["q_proj"])
        return peft.get_peft_model(llama(), config)

    def loss_of(model, data):
        return model(input_ids=tokens(data), labels=tokens(data)).loss

    setup = Setup(3, persist_below=0)
    engine, twin = setup.engine(make_model), setup.twin(make_model)
    monkeypatch.setattr("transformers.integrations.is_deepspeed_zero3_enabled", lambda: True)
    monkeypatch.setattr("peft.utils.integrations.check_deepspeed_zero3_enabled", lambda: True, raising=False)
    for number in range(4):
        engine.backward(loss_of(engine, batch(number)))
        twin.backward(number, loss_of=loss_of)
        twin.assert_grads(engine.grads.items())
        engine.step()
        twin.step()


class Distilled(nn.Module):
    def __init__(self):
        super().__init__()
        self.student, self.teacher = nn.Linear(5, 3), nn.Linear(5, 3).requires_grad_(False)

    def forward(self, data):
        return (self.student(data.randn(2, 5)) - self.teacher(data.randn(2, 5))).square().mean()


@pytest.mark.parametrize("through_data", [False, True])
def test_a_persistent_teacher_follows_through_its_partitions(through_data):
    setup = Setup(3, persist_below=1000)
    engine, twin = setup.engine(Distilled), setup.twin(Distilled)
    for number in range(3):
        micro_step(engine, number)
        twin.train(1, start=number)
        for model, part in ((engine.module, lambda p: p.ds_tensor), (twin.model, torch.Tensor.detach)):
            for old, new in zip(model.teacher.parameters(), model.student.parameters(), strict=True):
                (part(old).data if through_data else part(old)).lerp_(part(new), 0.5)
    engine(batch(9))
    twin.assert_weights(engine)


def test_one_rank_may_look_at_a_frozen_partition():
    setup = Setup(3, persist_below=1000)
    engine = train(setup.engine(Distilled), 1)
    assert rank() != 0 or engine.module.teacher.weight.ds_tensor.data.isfinite().all()
    setup.twin(Distilled).train(3).assert_weights(train(engine, 2, start=1))


class Cache:
    def __init__(self):
        self.kind, self.dtype, self.keys = Cache, torch.float32, []


class Caching(nn.Linear):
    def forward(self, x, cache):
        cache.keys.append(key := super().forward(x))
        return torch.tanh(key), cache


class WithCache(nn.ModuleList):
    def __init__(self):
        super().__init__(Caching(6, 6) for _ in range(4))

    def forward(self, data):
        x, cache = data.randn(2, 6), Cache()
        for layer in self:
            x, cache = layer(x, cache)
        return (x if data.number % 2 else cache.keys[-1] + cache.keys[1]).square().mean()


def test_a_layer_that_returns_a_cache_object_is_released():
    setup = Setup(3, persist_below=0)
    zero = {"stage3_max_reuse_distance": 0, "stage3_prefetch_bucket_size": 0}
    engine, twin = setup.engine(WithCache, zero=zero), setup.twin(WithCache)
    for number in range(2):
        loss = engine(batch(number))
        assert not any(map(is_whole, engine.parameters()))
        engine.backward(loss)
        engine.step()
    twin.train(2).assert_weights(engine)


class ReturnsBias(nn.Linear):
    def forward(self, x):
        return x @ self.weight.t(), self.bias


class AddsBias(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = ReturnsBias(4, 12)

    def forward(self, data):
        y, bias = self.layer(data.randn(2, 4))
        if hasattr(self.layer.weight, "ds_id"):
            assert bias.ds_param_alias.shape == (12,) and id(bias.ds_param_alias) in self._external_params
        return (y + bias).square().mean()


def test_a_returned_bias_becomes_the_callers_external_parameter():
    setup = Setup(3, persist_below=0)
    engine = train(setup.engine(AddsBias, zero={"stage3_max_reuse_distance": 0}), 4)
    setup.twin(AddsBias).train(4).assert_weights(engine)


def test_torchscript_works_and_destroy_undoes_every_patch():
    engine = train(Setup(3).engine(), 1)
    model, optimizer, x = engine.module, engine.optimizer, torch.ones(1, 2)
    if hasattr(torch.jit, "script"):  # torch 2.16 has removed it
        assert torch.equal(torch.jit.script(layer := nn.Linear(2, 2))(x), layer(x))
    engine.destroy()
    assert torch.nn.functional.linear is zero3_linear_wrap
    for each in (optimizer, optimizer.parameter_offload, model.embed._parameters, model.frozen.bias.ds_tensor):
        assert not type(each).__module__.startswith("deepspeed_ext")
    assert "zero_grad" not in {*vars(model), *vars(engine.basic_optimizer)}
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    assert not any(param._post_accumulate_grad_hooks or param._backward_hooks for param in model.parameters())


def in_another_thread(function):
    results = []
    thread = threading.Thread(target=lambda: results.append(function()))
    thread.start()
    thread.join()
    return results[0]


@pytest.mark.parametrize("stage", [0, 3])
def test_a_probe_tells_graphs_apart_whatever_thread_built_them(stage):
    engine = train(Setup(stage).engine(Net), 1)
    earlier = engine(batch(0))

    def probe(loss_of):
        with engine.probe("frozen.weight") as opened:
            engine.backward(loss_of())
        return opened.grads.norms()["frozen.weight"]

    assert probe(lambda: in_another_thread(functools.partial(engine, batch(0)))) == probe(lambda: engine(batch(0))) > 0

    def refusal():
        with pytest.raises(DeepSpeedExtError) as caught:
            probe(lambda: earlier)
        return str(caught.value)

    assert "ran before the probe" in in_another_thread(refusal)


@pytest.mark.ranks(2)
def test_a_parametrized_weight_counts_as_written_only_when_it_is():
    engine = train(Setup(3).engine(), 1)
    layer = engine.module.blocks[0].down
    weight, bias = layer.weight, layer.bias
    for name in ("weight", "bias"):
        torch.nn.utils.parametrize.register_parametrization(layer, name, torch.nn.Identity(), unsafe=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "deepspeed_ext")
        train(engine, 1)
    with torch.no_grad():
        weight.zero_(), bias.fill_(7.0)
    train(engine, 1)
    assert bias.ds_persist and bias.min() > 6 and weight.abs().max() < 0.1


def test_a_persistent_weight_is_written_when_gathered_and_then_directly():
    engine = train(Setup(3).engine(make_optimizer=functools.partial(torch.optim.SGD, lr=1e-6)), 1)
    bias = engine.module.blocks[0].down.bias
    with torch.no_grad():
        with deepspeed.zero.GatheredParameters(bias, modifier_rank=0):
            bias.fill_(3.0)
        engine(batch(0))
        bias.add_(4.0)
    train(engine, 1)
    assert_close({"bias": deepspeed_ext.full_param(bias).detach().cpu()}, {"bias": torch.full((7,), 7.0)})


def test_evaluating_other_weights_costs_the_master_weights_no_digits():
    engine, untouched = (train(Setup(3, "bf16").engine(), 2) for _ in range(2))
    trained = weights(engine)
    with torch.no_grad():
        for factor in (0.5, 1):
            with deepspeed.zero.GatheredParameters(list(engine.module.parameters()), modifier_rank=0):
                for name, param in engine.module.named_parameters():
                    param.copy_(trained[name] * factor)
            engine(batch(0))
    assert_identical(master_weights(train(engine, 1)), master_weights(train(untouched, 1)))


class Recomputing(nn.Module):
    """Its matrices are square, so a checkpoint cannot tell them from their transposes."""

    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(6, 6, bias=False), nn.Tanh(), nn.Linear(6, 6, bias=False))

    def forward(self, x):
        return x + checkpoint(self.mlp, x, use_reentrant=False)


class WithRecomputedParts(nn.Module):
    def __init__(self, part):
        super().__init__()
        self.part, self.blocks = part, nn.ModuleList(Recomputing() for _ in range(3))
        self.first, self.head = nn.Linear(6, 6), nn.Linear(6, 6, bias=False)

    def forward(self, data):
        x = self.first(data.randn(4, 6))
        return sum(self.part(self, chunk).square().mean() for chunk in x.chunk(2))


def recomputed(function):
    return lambda model, x: checkpoint(function, model, x, use_reentrant=False)


PARTS = {
    "inside a block": lambda model, x: model.blocks[1](model.blocks[0](x)),
    "a loss in chunks": lambda model, x: checkpoint(nn.functional.linear, x, model.head.weight, use_reentrant=False),
    "a block's inner module": recomputed(lambda model, x: model.blocks[0].mlp(model.blocks[1].mlp(x))),
    "a block and then its part": recomputed(lambda model, x: model.blocks[0].mlp(model.head(model.blocks[0](x)))),
}


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("entry", ["__call__", "forward"])
def test_a_checkpoint_that_is_not_around_whole_blocks(part, entry):
    setup, make_model = Setup(3), lambda: WithRecomputedParts(PARTS[part])
    engine = setup.engine(make_model)
    for number in range(3):
        engine.backward(getattr(engine.module, entry)(batch(number)))
        engine.step()
    setup.twin(make_model).train(3).assert_weights(engine)
