"""Backward passes that are not meant for the update, and those that the engine does not see begin."""

import gc
import weakref

import pytest
import torch
from deepspeed.runtime.sequence_parallel.ulysses_sp import TiledFusedLogitsLoss
from harness import STAGES, Net, Setup, assert_close, batch, micro_step, seeded, sgd, train
from small_model import Small, plain
from torch import nn

import deepspeed_ext

pytestmark = [pytest.mark.ranks(2), pytest.mark.filterwarnings("error:deepspeed_ext")]
SETUPS = [
    *(Setup(stage, gas=3) for stage in STAGES),
    Setup(1, "bf16", 3, fp32_accumulation=True),
    Setup(2, "fp16", 3, True),
]


@pytest.mark.parametrize("setup", SETUPS, ids=str)
@pytest.mark.parametrize("turns", ["by window", "by micro-batch", "by micro-batch, with loss.backward()"])
@pytest.mark.pairwise
def test_a_critic_drops_the_generators_pass(setup, turns):
    generator, critic = setup.engine(Small), setup.engine(Small)
    twin, length = setup.twin(Small), 3 if turns == "by window" else 1
    for start in range(0, 6, length):
        for number in range(start, start + length):
            critic.backward(plain(critic, batch(number)))
            critic.step()
            twin.backward(number, loss_of=plain)
            if number % 3 == 2:
                twin.step()
        for number in range(start, start + length):
            loss = critic(generator(batch(number).randn(2, 6))).float().square().mean()
            is_direct = "loss.backward" in turns and setup.precision != "fp16"
            loss.backward() if is_direct else generator.backward(loss)
            generator.step()
        critic.zero_grad()
    assert critic.global_steps == generator.global_steps == 2
    twin.assert_weights(critic)


@pytest.mark.parametrize("setup", SETUPS, ids=str)
@pytest.mark.pairwise
def test_a_pass_for_the_inputs_gradient_is_dropped_and_earlier_micro_batches_are_not(setup):
    engine = setup.engine()
    for number in range(6):
        engine.backward(engine(batch(90)))
        engine.zero_grad()
        micro_step(engine, number)
    setup.twin().train(2).assert_weights(engine)


@pytest.mark.parametrize("stage", [0, 2])
def test_a_pass_that_cannot_be_told_from_the_micro_batches_is_kept_with_a_warning(stage):
    engine, twin = Setup(stage, gas=3).engine(), Setup(stage, gas=3).twin()
    micro_step(engine, 0)
    engine.backward(engine(batch(1)))
    with pytest.warns(UserWarning, match=r"zero_grad\(\) keeps.*engine\.probe"):
        engine.zero_grad()
    engine.backward(engine(batch(90)))
    engine.zero_grad()  # from now on it can
    twin.backward(0), twin.backward(1)
    twin.assert_grads(engine.grads.items())


@pytest.mark.parametrize("setup", SETUPS, ids=str)
@pytest.mark.pairwise
@pytest.mark.slow
def test_passes_still_count_when_their_steps_follow_after_zero_grad(setup):
    engine = setup.engine()
    for start in (0, 3):
        for number in range(start, start + 3):
            engine.zero_grad()
            engine.backward(engine(batch(number)))
        for _ in range(3):
            engine.step()
    setup.twin().train(2).assert_weights(engine)


@pytest.mark.parametrize("stage", [0, 2])
def test_passes_under_no_sync_are_kept_and_that_is_said_once(stage):
    engine, twin = Setup(stage).engine(), Setup(stage).twin()
    with pytest.warns(UserWarning, match=r"no_sync.*grads\.discard\(\)") as caught:
        for number in range(3):
            with engine.no_sync():
                engine.backward(engine(batch(number)))
            engine.zero_grad()
            twin.backward(number)
    assert len(caught) == 1
    twin.assert_grads(engine.grads.items())


@pytest.mark.parametrize("setup", [Setup(0, gas=3), Setup(1, gas=3), Setup(2, gas=3), Setup(0, "bf16", 3)], ids=str)
def test_a_model_outlives_its_engine(setup):
    model = seeded(Net)
    engine, optimizer, *_ = deepspeed_ext.initialize(
        model=model, optimizer=sgd(model.parameters()), config=setup.config()
    )
    train(engine, 1)
    engine.backward(loss := engine(batch(3)))
    engine.step()
    alive = weakref.ref(engine)
    gc.disable()
    try:
        del engine
        for number in (4, 5):
            model.zero_grad()
            assert all(param.grad is None for param in model.parameters())
            model(batch(number)).backward()
    finally:
        gc.enable()
    assert alive() is None and loss.isfinite() and optimizer.param_groups
    trained = [param for param in model.parameters() if param.grad is not None]
    expected = torch.autograd.grad(model(batch(5)), trained)
    assert len(trained) == 14 and all(torch.equal(p.grad, grad) for p, grad in zip(trained, expected, strict=True))


def test_a_partitioned_model_keeps_its_engine():
    model = deepspeed_ext.initialize(model=seeded(Net), config=Setup(3).config())[0].module
    gc.collect()
    assert model(batch(0)).item() == pytest.approx(seeded(Net).to(model.gain.device)(batch(0)).item())
    deepspeed_ext.get_engine(model).destroy()


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_torch_func_grad_through_the_engine(stage):
    setup = Setup(stage, gas=2)
    engine, twin, x = setup.engine(Small), setup.twin(Small), batch(9).randn(2, 6)
    assert_close(*({"x": torch.func.grad(lambda x, model=model: model(x).sum())(x)} for model in (engine, twin.model)))
    for number in range(2):
        plain(engine, batch(number)).backward()
        twin.backward(number, loss_of=plain)
    twin.assert_grads(engine.grads.items())


class FusedHead(Small):
    """The head's backward runs inside forward."""

    def __init__(self):
        super().__init__()
        self.head, self.is_fused = nn.Linear(6, 5), False

    def forward(self, data):
        x, labels = super().forward(data.randn(1, 4, 6)), data.randn(1, 4).gt(0).long()
        if not self.is_fused:
            return self.loss(x[0], labels[0])
        return TiledFusedLogitsLoss.apply(FusedHead.loss, self, x, labels, None, 2, self.head.parameters(), "mean")

    def loss(self, x, labels):
        return nn.functional.cross_entropy(self.head(x).float(), labels)


@pytest.mark.parametrize("setup", [*SETUPS, Setup(0, "fp16"), Setup(3, "fp16", persist_below=0)], ids=str)
@pytest.mark.parametrize("start", ["engine.backward", "loss.backward", "divided by the program"])
@pytest.mark.pairwise
def test_a_loss_that_runs_the_heads_backward_inside_forward(setup, start):
    engine, twin = setup.engine(FusedHead), setup.twin(FusedHead)
    engine.module.is_fused = True
    for number in range(2 * setup.gas):
        engine(batch(90))  # whose backward never comes
        loss = 0.5 * engine(batch(number))
        if start == "loss.backward":
            engine.scale(loss).backward()
        else:
            is_divided = start != "engine.backward"
            engine.backward(loss / setup.gas if is_divided else loss, scale_wrt_gas=not is_divided)
        twin.backward(number, loss_of=lambda model, data: 0.5 * model(data))
        twin.assert_grads(engine.grads.items())
        engine.step()
        if (number + 1) % setup.gas == 0:
            twin.step()
    with engine.probe("head.weight") as probe:
        engine.backward(engine(batch(7)))
    twin.backward(7, divisor=1)
    assert_close({"g": probe.grads.full("head.weight")}, {"g": twin.grad("head.weight")}, setup.precision)
