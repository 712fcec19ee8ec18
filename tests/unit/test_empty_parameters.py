import functools

import pytest
import torch
from deepspeed.utils import safe_get_full_grad
from harness import (
    EACH_STORAGE,
    STAGES,
    Setup,
    assert_identical,
    assert_ours_ran,
    batch,
    initialize,
    seeded,
    train,
    weights,
)
from torch import nn

from deepspeed_ext import DeepSpeedExtError

pytestmark = pytest.mark.filterwarnings("ignore:Initializing zero-element")
SHAPES = {"flat": (0,), "no_rows": (0, 8), "no_columns": (8, 0), "to_nothing.weight": (0, 8), "to_nothing.bias": (0,)}


class WithEmpties(nn.Module):
    def __init__(self):
        super().__init__()
        self.flat, self.no_rows, self.no_columns = (
            nn.Parameter(torch.ones(shape)) for shape in list(SHAPES.values())[:3]
        )
        self.first, self.to_nothing, self.last = nn.Linear(8, 8), nn.Linear(8, 0), nn.Linear(8, 3)
        self.frozen = nn.Linear(8, 8).requires_grad_(False)

    def forward(self, data):
        x = self.frozen(self.first(data.randn(2, 8, dtype=self.flat.dtype)))
        x = x + (x @ self.no_columns) @ self.no_rows + self.flat.sum()
        return self.last(torch.cat([x, self.to_nothing(x)], dim=1)).float().square().mean()


@pytest.mark.parametrize(
    ("setup", "zero_init"), [*((setup, False) for setup in EACH_STORAGE), (Setup(3, persist_below=0), True)], ids=str
)
@pytest.mark.pairwise
def test_they_train_keep_their_shapes_and_have_gradients(setup, zero_init, shared_path):
    setup = setup.but(gas=2, clip=0.5)
    engine, twin = setup.engine(WithEmpties, zero_init=zero_init), setup.twin(WithEmpties)
    assert not {layout.name for layout in engine._training.window.layouts} & set(SHAPES)
    for number in range(4):
        assert {name: engine.module.get_parameter(name).shape for name in SHAPES} == SHAPES
        engine.backward(engine(batch(number)))
        twin.backward(number)
        twin.assert_grads(engine.grads.items())
        engine.grads.set("no_rows", torch.ones(0, 8))
        assert engine.grads.norms()["flat"] == engine.grads.stats()["no_rows"].max_abs == 0
        assert engine.grads.shard("no_columns").values.shape == (0,)
        if setup.stage == 3:
            assert safe_get_full_grad(engine.module.no_columns).shape == (8, 0)
        engine.step()
        if number % 2:
            twin.step()
            engine.save_checkpoint(shared_path)
            engine.load_checkpoint(shared_path)
    twin.assert_weights(engine)
    assert_ours_ran(engine)


def test_get_gradients_for_reduction_skips_them():
    engine = Setup(0).engine(WithEmpties)
    engine.backward(engine(batch(0)))
    assert [grad.numel() for grad in engine._get_gradients_for_reduction()[0]] == [64, 8, 24, 3]


def grouped(model):
    groups = [[model.flat, model.no_rows], model.first.parameters(), model.frozen.parameters(), model.last.parameters()]
    optimizer = torch.optim.SGD(
        [{"params": params, "lr": 0.1 * (i + 1)} for i, params in enumerate(groups)], momentum=0.5
    )
    factors = [functools.partial(pow, base) for base in (0.1, 0.5, 0.2, 0.9)]
    return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, factors)


@pytest.mark.parametrize("setup", EACH_STORAGE, ids=str)
@pytest.mark.pairwise
def test_groups_with_nothing_to_train_stay_visible_to_schedulers(setup, shared_path):
    def build():
        optimizer, scheduler = grouped(model := seeded(WithEmpties))
        return initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=setup.config())

    engine, twin = train(build(), 2), setup.twin(WithEmpties)
    twin.optimizer, scheduler = grouped(twin.model)
    for number in range(3):
        twin.train(1, start=number)
        scheduler.step()
    engine.save_checkpoint(shared_path)
    resumed = build()
    resumed.load_checkpoint(shared_path)
    for each in (engine, resumed):
        twin.assert_weights(train(each, 1, start=2))
        assert [group["lr"] for group in each.basic_optimizer.param_groups] == scheduler.get_last_lr()
    assert_identical(weights(resumed), weights(engine))


@pytest.mark.parametrize("stage", STAGES)
def test_a_scheduler_survives_the_removal_of_a_group_without_parameters(stage):
    model = seeded(WithEmpties)
    optimizer = torch.optim.SGD([{"params": [], "lr": 5.0}, {"params": model.parameters(), "lr": 0.1}])
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, [lambda step: 7.0, lambda step: 0.5**step])
    engine = initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=Setup(stage).config())
    assert train(engine, 2).get_lr() == [0.025]


def test_nothing_to_train_is_named():
    with pytest.raises(DeepSpeedExtError, match="nothing to train"):
        Setup(2).engine(lambda: WithEmpties().requires_grad_(False))
