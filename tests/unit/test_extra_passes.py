"""Backward passes that are not meant for the update, and those that the engine does not see begin."""

import contextlib
import gc
import weakref

import pytest
import torch
from deepspeed.runtime.sequence_parallel.ulysses_sp import TiledFusedLogitsLoss
from harness import DEVICE, STAGES, Net, Setup, assert_close, batch, micro_step, seeded, sgd, train
from small_model import Small, plain
from torch import nn

import deepspeed_ext
from deepspeed_ext import DeepSpeedExtError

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


@pytest.mark.parametrize("stage", [0, 3])
def test_a_critic_drops_the_passes_of_a_generator_that_has_no_engine(stage):
    setup = Setup(stage, gas=3)
    critic, twin, generator = setup.engine(Small), setup.twin(Small), seeded(Small).to(DEVICE)
    for number in range(3):
        for _ in range(2):
            critic(generator(batch(number).randn(2, 6))).square().mean().backward()
            critic.zero_grad()
        critic.backward(plain(critic, batch(number)))
        critic.step()
        twin.backward(number, loss_of=plain)
    twin.step()
    twin.assert_weights(critic)


@pytest.mark.parametrize("setup", SETUPS, ids=str)
@pytest.mark.pairwise
def test_a_dropped_first_micro_batch_does_not_come_back(setup):
    engine, twin = setup.engine(), setup.twin()
    engine.backward(engine(batch(90)))
    engine.zero_grad()
    engine.step()
    for number in (1, 2):
        micro_step(engine, number)
        twin.backward(number)
    twin.step()
    twin.assert_weights(engine)


@pytest.mark.parametrize("stage", [0, 2])
@pytest.mark.parametrize("bypasses", [False, True])
def test_a_pass_that_cannot_be_taken_back_is_an_error_every_time(stage, bypasses):
    setup = Setup(stage, gas=3)
    engine = setup.engine()

    def extra_pass():
        engine.module(batch(90)).backward() if bypasses else engine.backward(engine(batch(90)))
        engine.zero_grad()

    for _ in range(2):
        extra_pass()  # which is alone in the window
        micro_step(engine, 0)
        with pytest.raises(DeepSpeedExtError, match=r"zero_grad\(\) cannot drop.*engine\.probe"):
            extra_pass()
        engine.grads.discard()
    setup.twin().train(1).assert_weights(train(engine, 1))


def test_an_extra_pass_in_the_last_place_does_not_lose_micro_batches_in_silence():
    setup = Setup(2, gas=2)
    micro_step(engine := setup.engine(), 90)
    engine.backward(engine(batch(91)))
    engine.zero_grad()
    with pytest.raises(DeepSpeedExtError, match=r"dropped its micro-batches too.*grads\.discard"):
        micro_step(engine, 92)
    engine.grads.discard()
    setup.twin().train(1).assert_weights(train(engine, 1))


@pytest.mark.parametrize("stage", [0, 2])
@pytest.mark.parametrize("how", ["no_sync", "unmanaged"])
def test_passes_with_no_step_are_dropped_as_in_pytorch(stage, how):
    setup = Setup(stage)
    engine = setup.engine(managed_gradient_accumulation=how != "unmanaged")
    with engine.no_sync() if how == "no_sync" else contextlib.nullcontext():
        for number in (90, 91):
            engine.backward(engine(batch(number)))
    engine.zero_grad()
    setup.twin().train(1).assert_weights(train(engine, 1))


@pytest.mark.parametrize("stage", [0, 2])
def test_a_declared_boundary_stands_for_the_steps(stage):
    setup = Setup(stage, gas=3)
    engine = setup.engine()
    for number in range(3):
        engine.zero_grad()
        engine.set_gradient_accumulation_boundary(number == 2)
        engine.backward(engine(batch(number)))
    engine.step()
    setup.twin().train(1).assert_weights(engine)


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
