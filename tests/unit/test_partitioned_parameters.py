import deepspeed
import pytest
import torch
from harness import (
    DEVICE,
    DTYPES,
    STAGES,
    Net,
    Setup,
    assert_close,
    assert_identical,
    batch,
    from_all_ranks,
    is_whole,
    train,
)
from torch import nn

from deepspeed_ext import full_param, full_shape


def test_before_initialize_under_zero_init():
    with deepspeed.zero.Init(config_dict_or_path=Setup(3).config(), dtype=torch.float32):
        layer = nn.Linear(7, 5)
        layer.empty = nn.Parameter(torch.ones(0, 3))
    assert layer.weight.shape == (0,) and full_shape(layer.weight) == (5, 7) and full_shape(layer.empty) == (0, 3)
    whole = full_param(layer.weight)
    assert layer.weight.shape == (0,)
    with deepspeed.zero.GatheredParameters(layer.weight):
        assert_identical(whole, layer.weight)
        inside = full_param(layer.weight)
    assert_identical(from_all_ranks(inside.cpu()), from_all_ranks(whole.cpu())[::-1])
    (whole * 2).sum().backward()
    assert_identical(layer.weight.grad, torch.full((5, 7), 2.0, device=DEVICE))
    assert layer.weight.shape == (0,)


def test_plain_parameters():
    weight = nn.Parameter(torch.ones(2, 3))
    assert full_param(weight) is weight and full_shape(weight) == (2, 3)


def test_the_value_outlives_an_update():
    engine = Setup(3).engine()
    train(engine, 1)
    held = full_param(engine.module.gain)  # small enough to stay whole, and updated in place
    before = held.item()
    train(engine, 1, start=1)
    assert held.item() == before != full_param(engine.module.gain).item()


def with_weights_outside_their_modules(model, data):
    inner = getattr(model, "module", model)
    embedded = data.randn(2, 5, 11) @ full_param(inner.embed.weight)
    penalty = full_param(inner.blocks[0].up.weight).square().sum() + full_param(inner.unused.weight).abs().sum()
    return model(data, embedded) + 0.1 * penalty + full_param(inner.blocks[1].down.weight).sum()


@pytest.mark.parametrize(("stage", "zero_init"), [*((stage, False) for stage in STAGES), (3, True)])
def test_a_weight_used_outside_its_module_gets_its_gradient(stage, zero_init):
    setup = Setup(stage, gas=2)
    engine, twin = setup.engine(zero_init=zero_init), setup.twin()
    for number in range(4):
        engine.backward(with_weights_outside_their_modules(engine, batch(number)))
        twin.backward(number, loss_of=with_weights_outside_their_modules)
        twin.assert_grads(engine.grads.items())
        assert stage < 3 or not is_whole(engine.module.embed.weight)
        engine.step()
        if number % 2:
            twin.step()
    twin.assert_weights(engine)


def test_a_gather_around_the_forward_is_not_cut_short():
    engine, twin = Setup(3).engine(), Setup(3).twin()
    with deepspeed.zero.GatheredParameters(engine.module.embed.weight):
        engine.backward(engine(batch(0)))
        assert_close({"w": engine.module.embed.weight}, {"w": twin.model.embed.weight})
    engine.step()
    twin.train(1).assert_weights(engine)


def test_a_compiled_model_trains():
    setup = Setup(3)
    engine = setup.engine(lambda: nn.Sequential(nn.Linear(7, 5), nn.Tanh(), nn.Linear(5, 7)))
    twin = setup.twin(lambda: nn.Sequential(nn.Linear(7, 5), nn.Tanh(), nn.Linear(5, 7)))
    engine.compile(backend="eager")
    for number in range(3):
        engine.backward(engine(batch(number).randn(2, 7)).square().sum())
        engine.step()
        twin.backward(number, loss_of=lambda model, data: model(data.randn(2, 7)).square().sum())
        twin.step()
    twin.assert_weights(engine)


@pytest.mark.ranks(4)
def test_secondary_partitions():
    setup = Setup(3, gas=2)
    setup.twin(Net).train(3).assert_weights(train(setup.engine(zero={"zero_hpz_partition_size": 2}), 3))


class Quantized(nn.Module):
    """As in QLoRA: 4-bit codes packed into a frozen float tensor, some of whose words look like NaN."""

    def __init__(self, dtype):
        super().__init__()
        self.words = torch.arange(-(2**15), 2**15).to(torch.int16).repeat_interleave(2)
        self.packed, self.small = (
            nn.Parameter(words.clone().view(dtype), requires_grad=False) for words in (self.words, self.words[-18:])
        )
        self.adapter = nn.Parameter(torch.ones(4))

    def forward(self, data):
        self.seen = [param.data.view(torch.int16).cpu().clone() for param in (self.packed, self.small)]
        return self.adapter.float().sum()


@pytest.mark.parametrize("precision", DTYPES)
def test_gathering_keeps_every_bit_of_packed_weights(precision):
    model = train(Setup(3, precision, persist_below=5).engine(lambda: Quantized(DTYPES[precision])), 2).module
    assert_identical(model.seen, [model.words, model.words[-18:]])
