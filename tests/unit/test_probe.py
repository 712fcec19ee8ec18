import contextlib
import functools
import random

import deepspeed
import numpy
import pytest
import torch
from harness import (
    DEVICE,
    DTYPES,
    EACH_STORAGE,
    STAGES,
    Batch,
    Net,
    Setup,
    assert_close,
    assert_identical,
    batch,
    micro_step,
    rank,
    train,
    weights,
    world_size,
)
from language_models import llama, tokens
from small_model import Small
from torch import nn
from torch.utils.checkpoint import checkpoint

from deepspeed_ext import DeepSpeedExtError

SELECTED = ["embed.weight", "blocks.1.up.weight", "frozen.weight"]


def token_gradients(model, embed, data, backward):
    """The researcher's code, as it stands."""
    one_hot = nn.functional.one_hot(torch.arange(10, device=DEVICE).view(2, 5).roll(data.rank), 11)
    one_hot = one_hot.to(embed.weight.dtype).requires_grad_()
    with deepspeed.zero.GatheredParameters(embed.weight):
        embedded = one_hot @ embed.weight
    embedded.retain_grad()
    backward(model(data, embedded))
    return {"one_hot": one_hot.grad.float(), "embedded": embedded.grad.float()}


def expected_of(setup, make_model, ranks, times=1):
    """Input gradients on this rank, and weight gradients averaged over `ranks`."""
    inputs, sums = None, dict.fromkeys(SELECTED, 0)
    for other in ranks:
        model = setup.twin(make_model).model.to(DTYPES[setup.precision]).requires_grad_(True)
        found = token_gradients(model, model.embed, Batch((70, other)), torch.Tensor.backward)
        inputs = found if other == rank() else inputs
        sums = {
            name: total + times * model.get_parameter(name).grad.float() / len(ranks) for name, total in sums.items()
        }
    return inputs, sums


def check_probe(setup, engine, make_model=Net, backward=None, average=True, times=1):
    with engine.probe(SELECTED, average=average) as probe:
        for _ in range(times):
            inputs = token_gradients(engine, engine.module.embed, batch(70), backward or engine.backward)
            engine.step()
        inside = probe.grads.full(SELECTED[1])
    expected_inputs, expected = expected_of(setup, make_model, range(world_size()) if average else [rank()], times)
    assert_close(inputs, expected_inputs, setup.precision)
    assert_close(dict(probe.grads.items()), expected, setup.precision)
    assert_identical(probe.grads.full(SELECTED[1]), inside)
    assert engine.global_steps == 0
    return probe


@pytest.mark.parametrize("direct", [False, True])
@pytest.mark.parametrize("setup", [*EACH_STORAGE, Setup(3, "bf16"), Setup(2, sync="step")], ids=str)
@pytest.mark.pairwise
def test_gradients_are_right_in_mid_window_and_add_up(setup, direct):
    setup = setup.but(gas=4)
    engine = setup.engine()
    micro_step(engine, 0)
    engine.eval() if direct else engine.train()
    check_probe(setup, engine, backward=torch.Tensor.backward if direct else None, times=2)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.ranks(2)
def test_with_activation_checkpointing(stage, reentrant):
    setup, make_model = Setup(stage), functools.partial(Net, reentrant)
    engine, twin = setup.engine(make_model), setup.twin()
    check_probe(setup, engine, make_model)
    twin.backward(1)
    with engine.probe("blocks.1.up.weight") as probe:  # nothing before the checkpoint is selected
        engine.backward(engine(batch(1)))
    assert_close(dict(probe.grads.items()), {"blocks.1.up.weight": twin.grad("blocks.1.up.weight")})


@pytest.mark.parametrize("setup", [Setup(0), Setup(0, "bf16"), Setup(3), Setup(3, "bf16", offload=True)], ids=str)
def test_on_an_engine_with_no_optimizer(setup):
    engine = setup.engine(make_optimizer=None)
    check_probe(setup, engine)
    with pytest.raises(DeepSpeedExtError, match="needs an engine with an optimizer"):
        engine.grads.norms()


@pytest.mark.parametrize("stage", STAGES)
def test_each_ranks_own_gradient(stage):
    probe = check_probe(Setup(stage), Setup(stage).engine(), average=False)
    assert probe.grads.shard("embed.weight").values.numel() == 77


@pytest.mark.parametrize("stage", STAGES)
def test_only_the_selection_is_computed_and_it_is_kept_in_shards(stage):
    engine, computed = Setup(stage).engine(), []
    engine.module.blocks[0].up.weight.register_hook(computed.append)
    probe = check_probe(Setup(stage), engine)
    assert not computed and all(param.grad is None for param in engine.parameters())
    assert probe.grads.shard("embed.weight").values.numel() <= -(-77 // world_size())
    assert list(probe.grads.norms()) == list(probe.grads.stats()) == SELECTED
    with probe.grads.gathered("frozen.weight"):
        assert_identical(engine.module.frozen.weight.grad, probe.grads.full("frozen.weight"))
    with pytest.raises(DeepSpeedExtError, match="kept no gradient for gain"):
        probe.grads.full("gain")


@pytest.mark.parametrize("stage", STAGES)
def test_inputs_activations_and_autograd_grad_with_no_selection(stage):
    setup = Setup(stage, "fp16", gas=4)
    engine, results = setup.engine(), []
    reference = setup.twin().model.half()
    for model, inner, context in (
        (engine, engine.module, engine.probe()),
        (reference, reference, contextlib.nullcontext()),
    ):
        hidden, x = [], batch(3).randn(2, 5, 7, dtype=torch.half).requires_grad_()
        with (
            context,
            inner.blocks[0].register_forward_hook(lambda m, i, out, h=hidden: h.append(out) or out.retain_grad()),
        ):
            model(batch(3)).backward()
            (slope,) = torch.autograd.grad(model(batch(3), x), x)
        results.append({"hidden": hidden[0].grad, "x": slope})
    assert_close(*results, "fp16")


class Stateful(Net):
    def __init__(self):
        super().__init__()
        self.statistics = nn.BatchNorm1d(5, affine=False)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, data, embedded=None):
        self.calls = self.calls + 1
        x = nn.functional.dropout(data.randn(2, 5, 7), 0.3, self.training) * (random.random() + numpy.random.rand())
        x = self.statistics(x) + self.statistics.running_mean[:, None] + self.calls
        return super().forward(data, x.to(self.gain.dtype) / 9 + (0 if embedded is None else embedded))


@pytest.mark.parametrize("setup", [*EACH_STORAGE, Setup(3, sync="step")], ids=str)
@pytest.mark.pairwise
def test_training_cannot_tell(setup):
    def run(probes):
        engine, events = setup.but(gas=2, clip=0.5).engine(Stateful), []
        engine.lr_scheduler = torch.optim.lr_scheduler.ExponentialLR(engine.basic_optimizer, 0.9)
        engine.register_step_hook(lambda engine: events.append(engine.grads.norms()))
        engine.register_grad_hook(lambda name, grad: events.append(name), "local")
        for seed in (torch.manual_seed, random.seed, numpy.random.seed):
            seed(rank())
        for number in range(6):
            with contextlib.suppress(ZeroDivisionError), engine.probe(SELECTED) if probes else contextlib.nullcontext():
                if probes:
                    engine.train(number % 2 == 0)
                    engine.set_gradient_accumulation_boundary(True)
                    if number == 3:
                        engine.module.blocks[1].register_forward_hook(fail_in_backward(engine))
                    token_gradients(engine, engine.module.embed, batch(70), engine.backward)
                    engine.step()
                    engine.zero_grad()
                    assert 1 / (number - 4)
            micro_step(engine, number)
            if fetcher := engine._training.fetcher:
                events.append((fetcher._trace._cursor, len(fetcher._trace._uses)))
        counters = [engine.global_steps, engine.micro_steps, engine.get_lr(), engine._training.stage.loss_scale()]
        return weights(engine) | dict(engine.module.named_buffers()), events + counters

    def fail_in_backward(engine):
        def hook(module, inputs, output):
            module._forward_hooks.popitem()
            output.register_hook(lambda grad: 1 / 0)

        return hook

    (tensors, events), (expected_tensors, expected_events) = run(probes=True), run(probes=False)
    assert_identical(tensors, expected_tensors)
    assert events == expected_events


@pytest.mark.parametrize("stage", STAGES[:3])
def test_one_rank_may_probe_alone_below_stage_3(stage):
    setup = Setup(stage)
    engine = setup.engine()
    if rank() == 1:
        check_probe(setup, engine, average=False)
    setup.twin().train(1).assert_weights(train(engine, 1))


def test_wrong_uses_are_named():
    engine = Setup(3).engine()
    with pytest.raises(DeepSpeedExtError, match="matches no parameter"), engine.probe("nothing"):
        pass
    with engine.probe("gain") as probe:
        for call, message in [
            (probe.grads.norms, "no backward pass has run in this probe"),
            (engine.grads.norms, "inside a probe"),
            (engine.probe().__enter__, "inside a probe"),
        ]:
            with pytest.raises(DeepSpeedExtError, match=message):
                call()
    with engine.probe() as probe:
        with torch.no_grad(), pytest.raises(DeepSpeedExtError, match="enable_grad"):
            engine.backward(engine(batch(0)))
        engine.backward(engine(batch(0)))
    with pytest.raises(DeepSpeedExtError, match="Name the weights"):
        probe.grads.norms()
    Setup(3).twin().train(1).assert_weights(train(engine, 1))


class WithPositions(Small):
    def forward(self, data):
        x = data.randn(6, 6) + self.second.weight
        return checkpoint(self.first, x, use_reentrant=True).square().mean()


@pytest.mark.parametrize("stage", [0, 3])
def test_a_probe_through_a_checkpoint_that_only_another_weight_feeds(stage):
    setup = Setup(stage)
    engine, twin = setup.engine(WithPositions), setup.twin(WithPositions)
    with engine.probe("first.weight") as probe:
        engine.backward(engine(batch(0)))
    twin.backward(0)
    assert_close(dict(probe.grads.items()), {"first.weight": twin.grad("first.weight")})


@pytest.mark.parametrize("stage", [0, 3])
def test_a_graph_that_crosses_the_probes_boundary(stage):
    setup = Setup(stage)
    engine, twin = setup.engine(), setup.twin()
    twin.backward(0)
    earlier = engine(batch(0))
    with engine.probe("embed.weight") as probe:
        engine.backward(earlier, retain_graph=True)
        inside = engine(batch(0))
    assert_close(dict(probe.grads.items()), {"embed.weight": twin.grad("embed.weight")})
    with pytest.raises(DeepSpeedExtError, match=r"while frozen\.weight was frozen"), engine.probe("frozen.weight"):
        engine.backward(earlier)
    with pytest.raises(DeepSpeedExtError, match="a probe that has ended"):
        engine.backward(inside)
    engine.grads.discard()
    setup.twin().train(1).assert_weights(train(engine, 1))


@pytest.mark.ranks(2)
def test_a_rotary_embedding_that_grows_in_a_probe():
    def trained(with_probe):
        rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
        engine = Setup(0).engine(lambda: llama(max_position_embeddings=4, rope_parameters=rope))
        ids = tokens(batch(0))
        if with_probe:
            with engine.probe():
                engine(input_ids=ids)
        engine.backward(engine(input_ids=ids, labels=ids).loss)
        engine.step()
        return weights(engine)

    assert_identical(trained(True), trained(False))
