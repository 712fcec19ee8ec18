"""The programs in examples/recipes, and their functions against plain PyTorch or Opacus."""

import importlib
from pathlib import Path

import pytest
import torch
from harness import DEVICE, assert_close, rank, weights, world_size

import deepspeed_ext

pytestmark = pytest.mark.ranks(2)


@pytest.fixture
def recipe(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples" / "recipes")
    engines, initialize = [], deepspeed_ext.initialize
    monkeypatch.setattr(deepspeed_ext, "initialize", lambda **given: engines.append(initialize(**given)) or engines[-1])
    yield importlib.import_module
    for engine, *_ in engines:
        assert engine.zero_optimization_stage() == 3
        engine.destroy()


@pytest.fixture
def toy(recipe):
    return recipe("toy")


def everyones(toy, count, seed):
    parts = [toy.points(count, seed, DEVICE, other) for other in range(world_size())]
    return [torch.cat(column) for column in zip(*parts, strict=True)]


def flat_gradient(model, loss, **options):
    return torch.cat([grad.flatten() for grad in torch.autograd.grad(loss, list(model.parameters()), **options)])


def flat(named):
    return torch.cat([tensor.flatten() for tensor in dict(named).values()])


def test_mislabelled(recipe):
    assert recipe("mislabelled").main() == [7, 30, 51]


@pytest.mark.slow
def test_data_selection(recipe, toy):
    model, candidates = toy.classifier().to(DEVICE), toy.points(5, 1, DEVICE)
    target = flat_gradient(model, toy.losses(model, *everyones(toy, 8, 2)).mean())
    expected = [flat_gradient(model, loss, retain_graph=True) @ target for loss in toy.losses(model, *candidates)]
    scores = recipe("data_selection").scores(toy.zero3_engine(), candidates, toy.points(8, 2, DEVICE))
    torch.testing.assert_close(scores, torch.stack(expected), rtol=1e-4, atol=1e-4)
    blind, selected = recipe("data_selection").main()
    assert blind < 0.6 and selected > 0.9


def test_pcgrad(recipe, toy):
    engine, model = toy.zero3_engine(rate=1.0), toy.classifier().to(DEVICE)

    def tasks(model, inputs, labels):
        return [
            lambda sign=sign, n=n: sign * toy.losses(model, inputs[n::2], labels[n::2]).mean()
            for n, sign in enumerate((1, -2))
        ]

    first, second = (flat_gradient(model, task()) for task in tasks(model, *everyones(toy, 8, 0)))
    before, dot = flat(weights(engine)), first @ second
    cosine = recipe("pcgrad").pcgrad_step(engine, *tasks(engine, *toy.points(8, 0, DEVICE)))
    assert dot < 0 and cosine == pytest.approx(torch.cosine_similarity(first, second, 0).item(), rel=1e-4)
    projected = (first - dot / (second @ second) * second) + (second - dot / (first @ first) * first)
    torch.testing.assert_close(before - flat(weights(engine)), projected)
    assert min(recipe("pcgrad").main()) < 0


@pytest.mark.filterwarnings("ignore:Full backward hook", "ignore:Optimal order")
@pytest.mark.slow
def test_dp_sgd_against_opacus(recipe, toy):
    import opacus

    def by_opacus(noise_multiplier, inputs, labels):
        model = opacus.GradSampleModule(toy.classifier().to(DEVICE))
        options = {"noise_multiplier": noise_multiplier, "max_grad_norm": 4.5, "expected_batch_size": 20}
        optimizer = opacus.optimizers.DPOptimizer(torch.optim.SGD(model.parameters(), 1.0), **options)
        toy.losses(model, inputs, labels).mean().backward()
        norms = torch.cat([param.grad_sample.flatten(1) for param in model.parameters()], 1).norm(dim=1)
        assert norms.min() < 4.5 < norms.max()
        optimizer.step()
        return flat(model.named_parameters()).detach()

    def by_us(noise_multiplier, inputs, labels):
        engine = toy.zero3_engine(rate=1.0)
        dp_sgd.add_noise_at_each_update(engine, noise_multiplier * 4.5 / 20)
        dp_sgd.clipped_backward(engine, inputs, labels, 4.5, 20)
        engine.step()
        return flat(weights(engine))

    dp_sgd, own, everything = recipe("dp_sgd"), toy.points(12, 0, DEVICE), everyones(toy, 12, 0)
    expected = by_opacus(0, *everything)
    torch.testing.assert_close(by_us(0, *own), expected)
    one_is_empty = [column[: 0 if rank() else None] for column in own]
    torch.testing.assert_close(by_us(0, *one_is_empty), by_opacus(0, *toy.points(12, 0, DEVICE, 0)))
    ours, theirs = by_us(3, *own) - expected, by_opacus(3, *everything) - expected
    assert ours.std().item() == pytest.approx(theirs.std().item(), rel=0.25)  # about 7 standard errors
    reached, epsilon = dp_sgd.main()
    assert reached > 0.9 and 0.5 < epsilon < 2


def test_skip_spikes(recipe, toy):
    assert len(recipe("skip_spikes").main()) == 1
    engine = toy.zero3_engine()
    recipe("skip_spikes").skip_spikes(engine)
    for step in range(6):
        before = flat(weights(engine))
        engine.backward(toy.losses(engine, *toy.points(16, step, DEVICE)).mean() * (1000 if step == 4 else 1))
        engine.step()
        assert torch.equal(before, flat(weights(engine))) == (step == 4)


def test_hessian_vector(recipe, toy):
    engine, model = toy.zero3_engine(), toy.classifier().to(DEVICE)
    vector = {name: torch.randn(param.shape).to(DEVICE) for name, param in model.named_parameters()}
    gradient = flat_gradient(model, toy.losses(model, *everyones(toy, 8, 0)).mean(), create_graph=True)
    own = toy.points(8, 0, DEVICE)
    product = recipe("hessian_vector").hessian_times(engine, lambda: toy.losses(engine, *own).mean(), vector)
    assert_close({"all": flat(product.items())}, {"all": flat_gradient(model, gradient @ flat(vector))})
    assert recipe("hessian_vector").main() > 1


def test_grad_cache(recipe, toy):
    engine, model, grad_cache = toy.zero3_engine(), toy.classifier().to(DEVICE), recipe("grad_cache")
    batches = everyones(toy, 12, 0)[0].chunk(world_size())
    expected = flat_gradient(model, sum(grad_cache.contrastive_loss(model(x)) for x in batches) / world_size())
    grad_cache.cached_backward(engine, batches[rank()], grad_cache.contrastive_loss, chunk_size=5)
    assert_close({"all": flat(engine.grads.items())}, {"all": expected})
    history = grad_cache.main()
    assert history[-1] < history[0]
