"""Programs that are a little unusual, and that one PyTorch process gets right."""

import pytest
import torch
from harness import (
    DEVICE,
    STAGES,
    Net,
    Setup,
    assert_close,
    assert_identical,
    batch,
    master_weights,
    other_start,
    rank,
    train,
    weights,
)
from optimizers import collection, lamb
from torch import nn
from whole_layout import whole_of

from deepspeed_ext.errors import UnsupportedError

pytestmark = pytest.mark.ranks(2)


def adamw(params, lr=0.01):
    return torch.optim.AdamW(params, lr=lr, eps=1e-3, weight_decay=0.1)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_stage_0_takes_no_step_on_zero_gradients(precision):
    setup = Setup(0, precision)
    setup.twin(Net, adamw).train(2).assert_weights(train(setup.engine(Net, adamw), 2))


@pytest.mark.parametrize("setup", [Setup(0, "bf16"), Setup(2, "fp16"), Setup(3, "bf16", persist_below=10**6)], ids=str)
def test_a_write_that_is_taken_back_after_backward_costs_the_masters_nothing(setup):
    engine, plain = (train(setup.engine(Net, lambda params: adamw(params, 1e-5)), 2) for _ in range(2))
    for each in (engine, plain):
        loss, weight = each(batch(2)), each.module.unused.weight
        saved = weight.detach().clone()
        with torch.no_grad():
            weight.add_(0.01 * (each is engine))
        each.backward(loss)
        with torch.no_grad():
            weight.copy_(saved)
        each.step()
    assert_identical(master_weights(engine), master_weights(plain))


@pytest.mark.parametrize(
    "setup", [Setup(1, "bf16", fp32_accumulation=True), Setup(2), Setup(3, persist_below=10**6)], ids=str
)
def test_a_weight_that_is_replaced_by_its_transpose(setup):
    def make_model():
        model = Net()
        model.frozen.requires_grad_()
        return model

    engine, twin = train(setup.engine(make_model), 1), setup.twin(make_model).train(1)
    for model in (engine.module, twin.model):
        model.frozen.weight.data = model.frozen.weight.data.t()
    twin.train(1, start=1)
    assert_close(weights(train(engine, 1, start=1)), {n: p.detach() for n, p in twin.params.items()}, setup.precision)


@pytest.mark.parametrize("stage", [0, 1, 2])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_loss_that_one_rank_replaces_with_zero(stage, precision):
    setup = Setup(stage, precision)
    engine, twin = setup.engine(), setup.twin()
    for number in range(5):
        loss, is_dropped = engine(batch(number)), number in (0, 4)
        engine.backward(torch.zeros((), requires_grad=True, device=DEVICE) if is_dropped and rank() else loss)
        engine.step()
        twin.backward(number, loss_of=lambda model, data, n=is_dropped: model(data) * (not (n and data.rank)))
        twin.step()
    twin.assert_weights(engine)


def scheduled(base):
    class Scheduled(torch.optim.Optimizer):
        def __init__(self, params):
            self.inner = base(params)
            super().__init__(self.inner.param_groups, {})
            self.state, self.scheduler = self.inner.state, torch.optim.lr_scheduler.ExponentialLR(self.inner, 0.5)

        def step(self):
            self.inner.param_groups = self.param_groups
            self.inner.step()
            self.scheduler.step()

    return Scheduled


def in_two_groups(params):
    params = list(params)
    return adamw([{"params": params[:5]}, {"params": params[5:]}])


def centring(params):
    def centre(optimizer, *unused):
        for param in optimizer.param_groups[0]["params"]:
            if param.grad is not None and param.ndim > 1:
                param.grad -= param.grad.mean(1, keepdim=True)

    (optimizer := adamw(params)).register_step_pre_hook(centre)
    return optimizer


@pytest.mark.parametrize("stage", [2, pytest.param(3, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "make",
    [
        pytest.param(scheduled(lamb), id="holds a scheduler"),
        pytest.param(scheduled(in_two_groups), id="elementwise, and holds a scheduler"),
        pytest.param(lambda params: collection().TRAC(adamw(params)), id="TRAC"),
        pytest.param(lambda params: collection().Lookahead(adamw(params), k=2), id="Lookahead"),
        centring,
    ],
)
def test_unusual_optimizers_train_and_resume(stage, make, shared_path):
    def trainable(make):
        return lambda params: make([param for param in params if param.requires_grad])

    def net(make_model=Net):
        (model := make_model()).gain.requires_grad_(False)  # TRAC takes no scalars
        return model

    setup = Setup(stage)
    engine = train(setup.engine(net, trainable(make)), 2)
    engine.save_checkpoint(shared_path)
    (resumed := setup.engine(lambda: net(other_start), trainable(make))).load_checkpoint(shared_path)
    assert whole_of(resumed) or make is centring
    expected = {name: param.detach() for name, param in setup.twin(net, trainable(make)).train(4).params.items()}
    assert_close(weights(train(resumed, 2, start=2)), expected, slack=20)


@pytest.mark.parametrize("stage", STAGES)
def test_overlap_comm_false_leaves_no_collective_under_way(stage):
    setup = Setup(stage)
    engine, pending = setup.engine(zero={"overlap_comm": False}), []
    training = engine._training

    def look(grad):
        pending.extend(training.window.reducer._queue._in_flight)
        pending.extend(training.fetcher.gatherer._arrivals if training.fetcher else ())

    engine.module.embed.register_forward_hook(lambda module, inputs, output: output.register_hook(look) and None)
    setup.twin().train(4).assert_weights(train(engine, 4))
    assert not pending


class Dispatching(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        with torch._C._DisableTorchDispatch():
            result = operator(*args, **(kwargs or {}))
        return result.as_subclass(cls) if operator is torch.ops.aten.detach.default else result


def test_trained_tensor_subclasses_stay_on_deepspeeds_path():
    def make_model():
        model = nn.Linear(2, 2)
        model.weight = nn.Parameter(torch.ones(2, 2, device=DEVICE).as_subclass(Dispatching))
        return model

    with pytest.raises(UnsupportedError, match="tensor subclasses"):
        Setup(0).engine(make_model, deepspeed_ext={}).grads.norms()
