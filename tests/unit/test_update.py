"""The update gives what the optimizer gives in one process, whichever way it is stepped."""

import math

import deepspeed
import pytest
import torch
from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam
from deepspeed.utils import safe_get_full_fp32_param, safe_set_full_fp32_param
from harness import (
    DEVICE,
    EACH_STORAGE,
    STAGES,
    Net,
    Setup,
    assert_close,
    assert_identical,
    batch,
    initialize,
    master_weights,
    micro_step,
    rank,
    seeded,
    train,
    weights,
)
from optimizers import adafactor, adamw, amsgrad, collection, decaying_sgd, two_groups
from small_model import Experts
from torch import nn
from whole_layout import FLAT, slow

from deepspeed_ext import DeepSpeedExtError

pytestmark = pytest.mark.filterwarnings("error:deepspeed_ext")
WITH_MASTERS = [*EACH_STORAGE[1:], Setup(0, "bf16"), Setup(2, "bf16"), Setup(3, "bf16", persist_below=10**6)]


def never_steps_itself(monkeypatch, kind):
    monkeypatch.setattr(kind, "step", lambda self: pytest.fail("the kernel did not run"))


@pytest.mark.parametrize("setup", EACH_STORAGE, ids=str)
@pytest.mark.parametrize("make", [adamw, decaying_sgd, slow(amsgrad), slow(adafactor)])
def test_a_parameter_that_no_rank_used_is_skipped_and_has_its_own_count(setup, make):
    setup = setup.but(clip=0.5, bucket=40)
    engine, twin = setup.engine(Experts, make), setup.twin(Experts, make)
    twin.train(9).assert_weights(train(engine, 9))
    for name, param in engine.module.named_parameters():
        state, twins = engine.optimizer.state, twin.optimizer.state
        assert (param in state) == (twin.params[name] in twins) == ("experts.3" not in name)
        assert state[param].get("step") == twins[twin.params[name]].get("step")
    assert_identical(weights(engine)["experts.3.weight"], twin.start["experts.3.weight"])


@pytest.mark.parametrize("setup", EACH_STORAGE, ids=str)
@pytest.mark.parametrize("make", [adamw, slow(adafactor)])
@pytest.mark.ranks(2)
def test_a_gradient_that_is_kept_as_zeros_goes_on_moving_its_parameter(setup, make):
    engine, twin = setup.engine(Experts, make), setup.twin(Experts, make)
    for number in range(9):
        engine.backward(engine(batch(number)))
        twin.backward(number)
        if number == 2:
            engine.module.shared.bias.grad = twin.model.shared.bias.grad = None
        engine.step()
        twin.optimizer.step()
        for optimizer in (engine.optimizer if number % 2 else engine.module, twin.optimizer):
            optimizer.zero_grad(set_to_none=number == 6)
    twin.assert_weights(engine)
    assert engine.optimizer.state[engine.module.experts[0].weight]["step"] == 8


@pytest.mark.parametrize("setup", [Setup(1), Setup(3, offload=True)], ids=str)
@pytest.mark.parametrize(
    "options", [{"weight_decay": 0.1}, {"maximize": True, "lr": torch.tensor(0.02)}, {"betas": (0.5, 0.6)}]
)
@pytest.mark.ranks(2)
@pytest.mark.pairwise
def test_the_kernel_has_adams_options(setup, options, monkeypatch):
    def make(params):
        return torch.optim.Adam([{**group, **options} for group in two_groups(params)], lr=0.01, eps=1e-4)

    twin = setup.twin(Net, make).train(3)
    never_steps_itself(monkeypatch, torch.optim.Adam)
    twin.assert_weights(train(setup.engine(Net, make), 3))


@pytest.mark.parametrize("setup", [Setup(0, "bf16"), Setup(2), Setup(3, offload=True)], ids=str)
@pytest.mark.ranks(2)
def test_the_configs_adam_needs_no_build_and_offload_takes_any_optimizer(setup, monkeypatch):
    for builder in deepspeed.ops.adam.cpu_adam.CPUAdamBuilder, deepspeed.ops.adam.fused_adam.FusedAdamBuilder:
        monkeypatch.setattr(builder, "load", lambda *args: pytest.fail("built"))
    optimizer = {"type": "AdamW", "params": {"lr": 0.01, "eps": 0.03, "weight_decay": 0.5}}
    defaults = {"zero_allow_untested_optimizer": False, "zero_force_ds_cpu_optimizer": True}
    engine = initialize(model=seeded(Net), config=setup.config(optimizer=optimizer, **defaults))
    assert type(engine.basic_optimizer) is (DeepSpeedCPUAdam if setup.offload else FusedAdam)
    setup.twin(Net, adamw).train(2).assert_weights(train(engine, 2))
    setup.twin().train(1).assert_weights(train(setup.engine(**defaults), 1))


@pytest.mark.parametrize("setup", [Setup(2), slow(Setup(0, "bf16")), slow(Setup(3))], ids=str)
@pytest.mark.ranks(2)
def test_a_layer_that_is_frozen_for_a_while(setup):
    engine, twin = setup.engine(Net, adamw), setup.twin(Net, adamw)
    for start, updates, trains in (0, 9, False), (9, 2, True):
        for model in engine.module, twin.model:
            model.blocks[0].requires_grad_(trains)
        train(engine, updates, start), twin.train(updates, start)
    twin.assert_weights(engine)


WRITES = {
    "new data": lambda param: setattr(param, "data", param.data.clamp(max=0.125)),
    "through data": lambda param: param.data.clamp_(max=0.125),
    "transposed": lambda param: setattr(param, "data", param.data.clamp(max=0.125).t().contiguous().t()),
}


@pytest.mark.parametrize("setup", WITH_MASTERS, ids=str)
@pytest.mark.parametrize(
    ("write", "make"), [("new data", adamw), ("through data", decaying_sgd), slow("transposed", adafactor)]
)
@pytest.mark.ranks(2)
def test_every_write_reaches_the_next_update(setup, write, make):
    engine, twin = setup.engine(Net, make), setup.twin(Net, make)
    for number in range(4):
        engine.backward(engine(batch(number))), twin.backward(number)
        for model in engine.module, twin.model:
            WRITES[write](model.blocks[0].up.weight)
        engine.step(), twin.step()
    twin.assert_weights(engine)


@pytest.mark.parametrize("setup", [each for each in WITH_MASTERS if each.stage], ids=str)
@pytest.mark.ranks(2)
@pytest.mark.pairwise
def test_the_later_of_a_write_and_safe_set_counts_at_once(setup):
    engine, twin = train(setup.engine(Net, adamw), 1), setup.twin(Net, adamw).train(1)
    for name in "gain", "blocks.0.up.weight":
        param, value = engine.module.get_parameter(name), torch.full_like(twin.params[name], 0.1234567)
        param.data.fill_(0.5)
        assert safe_get_full_fp32_param(param).eq(0.5).all()
        safe_set_full_fp32_param(param, value)
        assert_identical(safe_get_full_fp32_param(param), value)
        assert_identical(weights(engine)[name], value.to(param.dtype).float())
        twin.params[name].data.copy_(value)
    twin.train(1, start=1).assert_weights(train(engine, 1, start=1))


@pytest.mark.parametrize("setup", [Setup(2, "bf16"), Setup(3, "bf16"), slow(Setup(0, "bf16"))], ids=str)
@pytest.mark.ranks(2)
def test_saving_swapped_in_weights_costs_the_masters_no_digits(setup, shared_path):
    engine, untouched = (train(setup.engine(Net, adamw), 2) for _ in range(2))
    param = engine.module.blocks[0].up.weight
    backup, param.data = param.data.clone(), torch.full_like(param, 0.25)
    engine.save_checkpoint(shared_path)
    param.data = backup
    assert_identical(*(master_weights(train(each, 1, start=2)) for each in (engine, untouched)))
    untouched.load_checkpoint(shared_path)
    assert master_weights(untouched)["blocks.0.up.weight"].eq(0.25).all()


@pytest.mark.parametrize("stage", [0, 2, slow(3)])
@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore")
def test_the_loss_scale_of_autocast_resumes(stage, shared_path):
    def start():
        return Setup(stage).engine(torch_autocast={"enabled": True, "dtype": "float16"})

    engine, resumed = start(), start()
    for _ in range(2):
        engine.backward(engine(batch(0)) * math.inf)
        engine.step()
    engine.save_checkpoint(shared_path), resumed.load_checkpoint(shared_path)
    one = torch.ones((), device=DEVICE, requires_grad=True)
    assert resumed.scale(one * 1).item() == engine.scale(one * 1).item() == 2**14


@pytest.mark.parametrize("setup", EACH_STORAGE, ids=str)
def test_the_programs_clipping_is_seen_by_reads_and_by_the_update(setup):
    engine, twin, norms = setup.engine(), setup.twin(), []
    engine.register_step_hook(lambda engine: norms.append(math.hypot(*filter(None, engine.grads.norms().values()))))
    for number, reads in enumerate([False, True]):
        engine.backward(engine(batch(number))), twin.backward(number)
        norm = engine._training.updater.clip_norm(0.05)
        assert norm == pytest.approx(nn.utils.clip_grad_norm_(twin.params.values(), 0.05).item(), rel=1e-2)
        if reads:
            twin.assert_grads(engine.grads.items())
        engine.step(), twin.step()
        assert [*norms[number:], float(engine.get_global_grad_norm())] == pytest.approx([norm, norm])
    twin.assert_weights(engine)


@pytest.mark.parametrize("is_autocast", [False, True])
@pytest.mark.ranks(2)
def test_stage_0_hides_the_loss_scale_from_torchs_clipping(is_autocast):
    setup = Setup(0, "fp32" if is_autocast else "fp16")
    engine = setup.engine(**{"torch_autocast": {"enabled": True, "dtype": "float16"}} if is_autocast else {})
    twin = Setup(0, "fp16", clip=0.02).twin()
    twin.start = {name: weight.clone() for name, weight in master_weights(engine).items()}
    for name, param in twin.params.items():
        param.data.copy_(twin.start[name])
    engine.backward(engine(batch(0)) / 16), twin.backward(0, divisor=16)
    norm = nn.utils.clip_grad_norm_(engine.module.parameters(), 0.02).item()
    engine.step(), twin.step()
    assert norm == pytest.approx(twin.norm, rel=1e-2) and norm > 0.02
    updates = ({name: end[name] - twin.start[name] for name in end} for end in (master_weights(engine), twin.params))
    assert_close(*updates, "fp16", slack=3)


@pytest.mark.parametrize("limit", [None, 0.5])
@pytest.mark.ranks(2)
def test_only_a_limit_in_the_config_clips_again(limit):
    config = Setup(2).config(gradient_clipping=limit)
    config = {key: value for key, value in config.items() if value is not None}
    engine = initialize(model=(model := seeded(Net)), optimizer=decaying_sgd(model.parameters()), config=config)
    twin = Setup(2, clip=limit or 2.0).twin(Net, decaying_sgd)
    engine.backward(100 * engine(batch(0))), twin.backward(0, divisor=0.01)
    engine._training.updater.clip_norm(2.0)
    engine.step(), twin.step()
    twin.assert_weights(engine)


@pytest.mark.parametrize("setup", [Setup(0, "fp16"), Setup(2, "bf16"), Setup(3)], ids=str)
@pytest.mark.parametrize("make", [adamw, adafactor])
@pytest.mark.ranks(2)
@pytest.mark.pairwise
def test_the_optimizers_hooks_see_the_parameters(setup, make):
    def add_hooks(optimizer, model):
        def centre(optimizer, *unused):
            for param in optimizer.param_groups[0]["params"]:
                if param.grad is not None and param.ndim == 2:
                    param.grad.sub_(param.grad.mean(1, keepdim=True)).add_(0.01)

        average = {name: param.detach().float().clone() for name, param in model.named_parameters()}

        def follow(*unused):
            for name, param in model.named_parameters():
                average[name].lerp_(param.detach().float(), 0.5)

        optimizer.register_step_pre_hook(centre), optimizer.register_step_post_hook(follow)
        return average

    setup = setup.but(clip=0.5)
    engine, twin = setup.engine(Net, make), setup.twin(Net, make)
    averages = add_hooks(engine.optimizer, engine.module), add_hooks(twin.optimizer, twin.model)
    twin.train(2).assert_weights(train(engine, 2))
    assert_close(*averages, setup.precision)


@pytest.mark.parametrize(
    ("setup", "ext"), [(Setup(2, "bf16"), FLAT), (Setup(3), {}), slow(Setup(0, "bf16"), {})], ids=str
)
@pytest.mark.ranks(2)
def test_a_schedule_free_optimizer_switches_the_weights(setup, ext):
    def make(params):
        optimizer = collection().ScheduleFreeAdamW(params, lr=0.05, eps=1e-3, betas=(0.6, 0.9))
        optimizer.train()
        return optimizer

    engine, twin = train(setup.engine(Net, make, ext=ext), 3), setup.twin(Net, make).train(3)
    before = master_weights(engine)
    engine.optimizer.eval(), twin.optimizer.eval()
    twin.assert_weights(engine)
    assert not torch.equal(master_weights(engine)["gain"], before["gain"])
    engine.basic_optimizer.train(), twin.optimizer.train()
    assert_close(master_weights(engine), before)
    twin.train(1, start=3).assert_weights(train(engine, 1, start=3))


@pytest.mark.parametrize("setup", [Setup(0, "bf16"), Setup(1), Setup(3)], ids=str)
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.ranks(2)
def test_a_scheduler_takes_the_returned_optimizer_and_acts_after_a_load(setup, shared_path):
    def adagrad(params):
        return torch.optim.Adagrad(params, lr=0.1, initial_accumulator_value=0.1)

    engine, twin = setup.engine(Net, adagrad), setup.twin(Net, adagrad)
    schedulers = [torch.optim.lr_scheduler.CosineAnnealingLR(each.optimizer, 4) for each in (engine, twin)]
    for number in range(3):
        micro_step(engine, number), twin.train(1, number)
        for scheduler in schedulers:
            scheduler.step()
        engine.save_checkpoint(shared_path), engine.load_checkpoint(shared_path)
    twin.assert_weights(engine)
    assert engine.optimizer.param_groups[0]["params"][0] is next(engine.module.parameters())


@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.ranks(2)
def test_the_programs_own_optimizer_steps_and_wrappers_around_that_run(stage):
    engine, twin, calls = Setup(stage).engine(Net, adamw), Setup(stage).twin(Net, adamw), []
    engine.backward(engine(batch(0)))
    step = engine.basic_optimizer.step
    step()
    engine.basic_optimizer.step = lambda: calls.append(step())
    twin.train(2).assert_weights(train(engine, 1, start=1))
    assert len(calls) == 1


@pytest.mark.ranks(2)
def test_an_optimizer_that_first_uses_shapes_late_gets_whole_parameters():
    class Late(torch.optim.SGD):
        calls = 0

        def step(self, closure=None):
            self.calls += 1
            for param in (param for group in self.param_groups for param in group["params"]):
                if self.calls >= 7 and param.grad is not None:
                    param.grad /= param.grad.abs().max()
            super().step()

    Setup(2).twin(Net, Late).train(8).assert_weights(train(Setup(2).engine(Net, Late), 8))


@pytest.mark.parametrize("stage", [slow(stage) if stage % 2 else stage for stage in STAGES])
@pytest.mark.ranks(2)
def test_many_micro_batches_in_bf16_are_summed_in_fp32(stage):
    class Sum(nn.Linear):
        def forward(self, data):
            return self.weight.sum() * (1.0 if data.number == 0 else 2.0**-9)

    engine = Setup(stage, "bf16", gas=32).engine(lambda: Sum(4, 4, bias=False))
    for number in range(31):
        micro_step(engine, number)
    engine.backward(engine(batch(31)))
    assert engine.module.weight.grad[0, 0].item() == pytest.approx((1 + 31 * 2.0**-9) / 32, rel=2.0**-8)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.ranks(2)
def test_stage_0_trains_a_parameter_outside_the_model_as_one(precision):
    class Both(nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.temperature = Net(), nn.Parameter(torch.tensor(1.0))

        def forward(self, data):
            return self.net(data) * self.temperature

    setup, both = Setup(0, precision, clip=0.5), seeded(Both).to(DEVICE)
    both.temperature.data += rank()
    engine = initialize(model=both.net, optimizer=decaying_sgd(both.parameters()), config=setup.config())
    for number in range(2):
        engine.backward(engine(batch(number)) * both.temperature)
        engine.step()
    expected = setup.twin(Both, decaying_sgd).train(2).params["temperature"].detach()
    assert_close({"": both.temperature.detach()}, {"": expected}, precision, slack=0.1 if precision == "bf16" else 1)


@pytest.mark.ranks(2)
def test_amsgrad_in_a_later_group_is_named():
    engine = Setup(2).engine(Net, lambda params: adamw(list(params)[1:]))
    engine.optimizer.add_param_group({"params": [engine.module.gain], "amsgrad": True})
    with pytest.raises(DeepSpeedExtError, match="amsgrad"):
        train(engine, 1)


@pytest.mark.parametrize("clip", [0.0, 0.1])
def test_at_stage_0_the_programs_own_step_gets_reduced_and_clipped_gradients(clip):
    setup = Setup(0, gas=2, clip=clip)
    engine = setup.engine()
    for number in range(2):
        engine.backward(engine(batch(number)))
    engine.optimizer.step()
    setup.twin().train(1).assert_weights(engine)
