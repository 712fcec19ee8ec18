"""fp16 `torch_autocast`: the weights are in fp32, and the loss has a scale."""

import math

import optimizers
import pytest
import torch
from harness import (
    STAGES,
    Net,
    Setup,
    assert_close,
    assert_identical,
    assert_ours_ran,
    batch,
    master_weights,
    rank,
    train,
)

AUTOCAST = {"torch_autocast": {"enabled": True, "dtype": "float16"}}
FIRST_SCALE = 2.0**16
NAME = "blocks.1.up.weight"


class Gentle(Net):
    """Its gradients fit into fp16 at the first scale. So do its weights, which stage 3 gathers in fp16."""

    def __init__(self):
        super().__init__()
        self.half().float()

    def forward(self, batch):
        return super().forward(batch) / 16


def scale_of(engine):
    return (engine.torch_autocast_z0_gradscaler or engine.optimizer.torch_autocast_gradscaler).get_scale()


def assert_same_update(actual, expected, start):
    assert_close(*({name: each[name].detach() - start[name] for name in start} for each in (actual, expected)), "fp16")


@pytest.mark.pairwise
@pytest.mark.parametrize("clip", [0.0, 0.02, 100.0])
@pytest.mark.parametrize(
    "setup",
    [*map(Setup, STAGES), Setup(2, gas=2, sync="step"), Setup(2, offload=True), Setup(3, offload=True)],
    ids=str,
)
def test_gradients_norms_and_clipping_know_the_scale(setup, clip):
    setup = setup.but(clip=clip)
    engine, twin = setup.engine(Gentle, **AUTOCAST), setup.twin(Gentle)
    for update in range(2):
        for number in range(update * setup.gas, (update + 1) * setup.gas):
            engine.backward(engine(batch(number)))
            twin.backward(number)
            assert_close(dict(engine.grads.items()), twin.grads(), "fp16")
            engine.step()
        twin.step()
        assert twin.norm > 0.02
        if setup.stage or clip:
            assert float(engine.get_global_grad_norm()) == pytest.approx(twin.norm, rel=0.01)
    assert_same_update(master_weights(engine), twin.params, twin.start)
    assert scale_of(engine) == FIRST_SCALE
    assert_ours_ran(engine)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [2, 3])
def test_without_clipping_training_and_checkpoints_are_deepspeeds(stage, shared_path):
    setup = Setup(stage)
    stock, ours, spare_stock, spare_ours = (setup.engine(Gentle, stock=each, **AUTOCAST) for each in [True, False] * 2)
    train(stock, 1).save_checkpoint(shared_path, "stock")
    train(ours, 1).save_checkpoint(shared_path, "ours")
    spare_stock.load_checkpoint(shared_path, "ours")
    spare_ours.load_checkpoint(shared_path, "stock")
    twin = setup.twin(Gentle).train(2)
    for engine in (stock, ours, spare_stock, spare_ours):
        assert_same_update(master_weights(train(engine, 1, start=1)), twin.params, twin.start)


@pytest.mark.parametrize("stage", STAGES)
def test_an_overflow_on_one_rank_halves_the_scale_on_all_and_good_steps_raise_it(stage, caplog):
    setup = Setup(stage, clip=0.02)
    engine, twin = setup.engine(Gentle, **AUTOCAST), setup.twin(Gentle)
    (engine.torch_autocast_z0_gradscaler or engine.optimizer.torch_autocast_gradscaler).set_growth_interval(2)
    with engine.module.get_parameter(NAME).register_hook(lambda grad: grad * (math.inf if rank() == 1 else 1)):
        train(engine, 1)
    assert engine.grads.nonfinite == [(NAME, 1, 0)] and "NaN or Inf" not in caplog.text
    assert_identical(master_weights(engine), twin.start)
    scales = [scale_of(engine), *(scale_of(train(engine, 1, start=number)) for number in range(3))]
    assert scales == [FIRST_SCALE / 2, FIRST_SCALE / 2, FIRST_SCALE, FIRST_SCALE]
    assert_same_update(master_weights(engine), twin.train(3).params, twin.start)


@pytest.mark.parametrize("stage", [1, 3])
def test_a_gradient_that_overflows_only_in_the_fp16_reduction_skips_the_update(stage):
    engine = Setup(stage).engine(Gentle, **AUTOCAST)
    before = master_weights(engine)
    with engine.module.get_parameter(NAME).register_hook(lambda grad: torch.full_like(grad, 1e6)):
        train(engine, 1)
    assert engine.skipped_steps == 1 and scale_of(engine) == FIRST_SCALE / 2
    assert_identical(master_weights(engine), before)


@pytest.mark.parametrize("stage", [2, 3])
def test_a_direct_backward_and_whole_parameters(stage):
    setup = Setup(stage, clip=0.02)
    engine, twin = setup.engine(Gentle, optimizers.adafactor, **AUTOCAST), setup.twin(Gentle, optimizers.adafactor)
    engine.scale(engine(batch(0))).backward()
    engine.step()
    assert_close(master_weights(engine), {name: param.detach() for name, param in twin.train(1).params.items()}, "fp16")


@pytest.mark.parametrize("stage", STAGES)
def test_with_fp16_weights_too_the_loss_is_scaled_once(stage):
    setup = Setup(stage, "fp16", clip=0.5)
    setup.twin().train(2).assert_weights(train(setup.engine(**AUTOCAST), 2))
