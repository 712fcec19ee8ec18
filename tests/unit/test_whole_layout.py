"""Optimizers that need whole parameters get them, and then do what they do in one process."""

import random

import deepspeed
import optimizers
import pytest
import torch
from deepspeed.ops.adam import FusedAdam
from deepspeed.utils import (
    safe_get_full_grad,
    safe_get_full_optimizer_state,
    safe_get_local_optimizer_state,
    safe_set_full_optimizer_state,
    safe_set_local_optimizer_state,
)
from harness import (
    DEVICE,
    EACH_STORAGE,
    EVERY_LAYOUT,
    Net,
    Setup,
    assert_close,
    assert_identical,
    assert_ours_ran,
    batch,
    from_all_ranks,
    initialize,
    master_weights,
    micro_step,
    rank,
    seeded,
    train,
    weights,
    world_size,
)
from optimizers import COUPLE, NEED_SHAPES, adafactor, lamb, muon, prodigy
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from whole_layout import FLAT, WHOLE, assert_same_weights, slow, train_together, whole_of

from deepspeed_ext import DeepSpeedExtError
from deepspeed_ext.optim.nested import tensors_in


def said(caplog):
    return [record.message for record in caplog.records if record.name == "deepspeed_ext"]


def assert_said_once(caplog, text):
    assert [text in message for message in said(caplog)] == [True] * (rank() == 0)


@pytest.mark.parametrize("setup", [Setup(2, gas=2), slow(Setup(3))], ids=str)
@pytest.mark.parametrize("make", NEED_SHAPES + COUPLE)
def test_weights_equal_those_of_one_process(setup, make, caplog):
    engine, twin = setup.engine(Net, make, zero_allow_untested_optimizer=False), setup.twin(Net, make)
    assert_said_once(caplog, "couples its parameters" if make in COUPLE else "may depend on shapes")
    train_together(engine, twin, 5)
    assert_same_weights(engine, twin)
    assert whole_of(engine).steps == 5
    assert_ours_ran(engine)


@pytest.mark.parametrize("setup", [each if each in EACH_STORAGE else slow(each) for each in EVERY_LAYOUT], ids=str)
def test_clipping_and_unscaling_come_first_in_every_storage(setup):
    def lars(params):  # unlike Adam's, its update grows with the gradient
        return optimizers.collection().LARS(params, lr=0.5, momentum=0.5, weight_decay=0.1, trust_coefficient=0.1)

    setup = setup.but(clip=0.3, gas=2)
    engine, twin = train(setup.engine(Net, lars), 3), setup.twin(Net, lars).train(3)
    twin.assert_weights(engine)
    assert twin.norm > 0.3 and (whole_of(engine) is None) == (setup.stage == 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setup", "zero"),
    [
        (Setup(0, "bf16"), {}),
        (Setup(2, "bf16"), {"round_robin_gradients": True}),
        (Setup(3, "fp16"), {"sub_group_size": 50}),
        (Setup(1, bucket=10**6), {}),
    ],
    ids=str,
)
def test_other_arrangements(setup, zero):
    engine, twin = setup.engine(Net, optimizers.galore, zero=zero), setup.twin(Net, optimizers.galore)
    train_together(engine, twin, 3)
    assert_same_weights(engine, twin)


@pytest.mark.parametrize("setup", [Setup(2), slow(Setup(3))], ids=str)
def test_adam_stays_flat_without_a_word_and_bit_for_bit(setup, caplog):
    def adam(params):
        return type("MyAdam", (torch.optim.AdamW,), {})(params, lr=0.01)

    engines = [train(setup.engine(Net, adam, ext=ext), 2) for ext in ({}, FLAT, WHOLE)]
    assert [whole_of(engine) is not None for engine in engines] == [False, False, True] and not said(caplog)
    assert_identical(weights(engines[0]), weights(engines[1]))
    assert_close(weights(engines[2]), weights(engines[1]))


@pytest.mark.slow
@pytest.mark.parametrize("setup", [Setup(0, "bf16"), Setup(2, offload=True), Setup(3, offload=True)], ids=str)
def test_deepspeeds_own_adams(setup, caplog):
    def adam(params):
        return (deepspeed.ops.adam.DeepSpeedCPUAdam if setup.offload else FusedAdam)(params, lr=0.01)

    flat, whole = (setup.engine(Net, adam, ext=ext) for ext in ({}, WHOLE))
    train_together(whole, twin := setup.twin(Net, lambda params: torch.optim.AdamW(params, 0.01, weight_decay=0)), 2)
    assert whole_of(flat) is None and whole_of(whole).steps == 2 and not said(caplog)
    assert_close(master_weights(whole), {name: param.detach() for name, param in twin.params.items()})


@pytest.mark.slow
@pytest.mark.parametrize("zero_init", [False, True])
def test_state_that_the_constructor_made(zero_init):
    def adagrad(params):
        return torch.optim.Adagrad(params, lr=0.1, initial_accumulator_value=0.5)

    engine, twin = Setup(3).engine(Net, adagrad, zero_init=zero_init, ext=WHOLE), Setup(3).twin(Net, adagrad)
    train_together(engine, twin, 2)
    assert_same_weights(engine, twin)


def test_the_flat_layout_can_be_asked_for(caplog):
    def lion(params):
        return optimizers.collection().Lion(params, lr=0.01)

    ours, stock = (train(Setup(2).engine(Net, lion, stock, ext=FLAT), 2) for stock in (False, True))
    assert whole_of(ours) is None and not said(caplog)
    assert_identical(weights(ours), weights(stock))


def test_a_callable_sees_true_shapes_under_zero_init():
    setup, config = Setup(3), Setup(3).config()
    engines = []
    for make in muon, lambda params: torch.optim.AdamW(optimizers.two_groups(params)):
        with deepspeed.zero.Init(config_dict_or_path=config, dtype=torch.float32):
            model = Net()
        with deepspeed.zero.GatheredParameters(list(model.parameters()), modifier_rank=0):
            model.load_state_dict(seeded(Net).state_dict())
        engines.append(initialize(model=model, optimizer=make, model_parameters=model.parameters(), config=config))
    train_together(engines[0], twin := setup.twin(Net, muon), 2)
    assert_same_weights(engines[0], twin)
    assert [group["weight_decay"] for group in engines[1].optimizer.param_groups] == [0]  # as DeepSpeed has it


@pytest.mark.parametrize("setup", [Setup(1), slow(Setup(3))], ids=str)
@pytest.mark.parametrize("make", [muon, prodigy])
@pytest.mark.filterwarnings("error::UserWarning")
def test_schedulers_and_the_optimizers_hooks_run_once(setup, make):
    def decay(optimizer):
        return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    def halve_gradients(optimizer, *_):
        calls.append(optimizer)
        for param in (param for group in optimizer.param_groups for param in group["params"]):
            param.grad is None or param.grad.mul_(0.5)

    model, twin, calls = seeded(Net), setup.twin(Net, make), []
    optimizer, scheduler = make(model.parameters()), decay(twin.optimizer)
    engine = initialize(model=model, optimizer=optimizer, lr_scheduler=decay(optimizer), config=setup.config())
    for update in range(4):
        if update == 2:
            optimizer.register_step_pre_hook(halve_gradients)
            twin.optimizer.register_step_pre_hook(halve_gradients)
        train_together(engine, twin, 1, update)
        scheduler.step()
    assert_same_weights(engine, twin)
    assert calls == [twin.optimizer, optimizer] * 2 and engine.get_lr() == scheduler.get_last_lr()


def test_a_hook_on_one_rank():
    engine, twin, calls = Setup(2).engine(Net, lamb), Setup(2).twin(Net, lamb), []
    if rank() == 1:
        engine.basic_optimizer.register_step_post_hook(lambda *_: calls.append(1))
    train_together(engine, twin, 2)
    assert_same_weights(engine, twin)
    assert len(calls) == 2 * (rank() == 1)


@pytest.mark.parametrize("setup", [Setup(2, "fp16"), slow(Setup(3))], ids=str)
def test_step_hooks_the_monitor_skipped_steps_and_freezing(setup, shared_path):
    def edit(engine):
        engine.grads.set("gain", torch.tensor(torch.nan if engine.global_steps == 1 else 0.25))

    path = shared_path / "grads.jsonl"
    engine, twin = setup.engine(Net, lamb, ext={"monitor": {"every": 1, "path": str(path)}}), setup.twin(Net, lamb)
    train_together(engine, twin, 1)
    with engine.register_step_hook(edit):
        micro_step(engine, 1)
    assert_same_weights(engine, twin)
    assert engine.skipped_steps == 1 and whole_of(engine).steps == 1

    engine.module.blocks[0].up.weight.requires_grad_(False)
    twin.params["blocks.0.up.weight"].requires_grad_(False)
    train_together(engine, twin, 2, start=2)
    engine.module.blocks[0].up.weight.requires_grad_(True)  # or DeepSpeed does not show its fp32 copy
    assert_same_weights(engine, twin)
    assert rank() or len(path.read_text().splitlines()) == 4


class Noisy(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})
        self.fail_at = None

    @torch.no_grad()
    def step(self, closure=None):
        for param in (param for group in self.param_groups for param in group["params"] if param.grad is not None):
            if param.shape == self.fail_at:
                raise ArithmeticError("no convergence")
            self.state[param]["noise"] = torch.randn_like(param) * random.random()
            param.sub_(self.state[param]["noise"] + param.grad / (param.grad.norm() + 1), alpha=0.01)


def test_the_programs_random_numbers_are_left_alone():
    engine, noises = Setup(2).engine(Net, Noisy), []
    for number in range(2):
        before = torch.get_rng_state(), random.getstate()
        micro_step(engine, number)
        assert torch.equal(torch.get_rng_state(), before[0]) and random.getstate() == before[1]
        for block in engine.module.blocks:
            noises.append(safe_get_full_optimizer_state(block.up.weight, "noise")[0, 0].item())
    assert len(set(noises)) == 4


@pytest.mark.parametrize("setup", [Setup(2), slow(Setup(3))], ids=str)
def test_a_failure_on_the_owner_is_raised_on_all_ranks(setup):
    engine = train(setup.engine(Net, Noisy), 1)
    engine.basic_optimizer.fail_at = (11, 7)
    with pytest.raises(DeepSpeedExtError, match=r"Noisy.step\(\) failed on rank \d with ArithmeticError: no conv"):
        micro_step(engine, 1)
    assert_identical(weights(engine), master_weights(engine))
    engine.basic_optimizer.fail_at = None
    before, after = weights(engine), weights(train(engine, 1, start=2))
    assert not torch.equal(before["embed.weight"], after["embed.weight"])


def test_an_optimizer_that_communicates_needs_the_config_to_say_flat():
    class Reducing(torch.optim.SGD):
        def step(self, closure=None):
            torch.distributed.all_reduce(torch.zeros(1, device=DEVICE))
            super().step()

    with pytest.raises(DeepSpeedExtError, match=r'Reducing communicates between ranks .* "flat"'):
        Setup(2).engine(Net, Reducing)
    Setup(2).twin(Net, torch.optim.SGD).train(2).assert_weights(train(Setup(2).engine(Net, Reducing, ext=FLAT), 2))


def test_deepspeeds_own_path_needs_the_config_to_say_flat():
    zero = {"zero_quantized_nontrainable_weights": True}
    assert whole_of(train(Setup(2).engine(Net, lamb, zero=zero, deepspeed_ext=FLAT), 1)) is None
    with pytest.raises(DeepSpeedExtError, match="Lamb needs whole parameters, which quantized weights"):
        Setup(2).engine(Net, lamb, zero=zero, deepspeed_ext={})


@pytest.mark.parametrize("setup", [slow(Setup(2)), slow(Setup(1, "bf16", fp32_accumulation=True)), Setup(3)], ids=str)
def test_deepspeeds_functions_reach_the_state(setup):
    engine, twin = setup.engine(Net, adafactor), setup.twin(Net, adafactor)
    param, twins = engine.module.blocks[1].up.weight, twin.params["blocks.1.up.weight"]
    with pytest.raises(DeepSpeedExtError, match="no tensor named 'row_var'"):
        safe_get_full_optimizer_state(param, "row_var")
    train_together(engine, twin, 1)
    state = twin.optimizer.state[twins]
    assert_identical(safe_get_full_optimizer_state(param, "row_var"), state["row_var"])
    safe_set_full_optimizer_state(param, state["row_var"].mul_(3), "row_var")
    if setup.stage == 3:
        safe_set_local_optimizer_state(param, safe_get_local_optimizer_state(param, "col_var") * 5, "col_var")
        state["col_var"].mul_(5)
        assert_identical(safe_get_full_optimizer_state(param, "col_var"), state["col_var"])
    train_together(engine, twin, 1, start=1)
    assert_same_weights(engine, twin)
    engine.backward(engine(batch(2)))
    assert_identical(safe_get_full_grad(param), engine.grads.full("blocks.1.up.weight"))


@pytest.mark.parametrize("setup", [Setup(2), slow(Setup(3))], ids=str)
def test_offloading_between_steps(setup):
    engine, twin = setup.engine(Net, muon), setup.twin(Net, muon)
    states = deepspeed.runtime.zero.offload_config.OffloadStateTypeEnum
    train_together(engine, twin, 1)
    engine.offload_states([states.lp_grads] if setup.stage == 3 else None, pin_memory=False)
    if setup.stage == 2:
        assert all(tensor.is_cpu for _, tensor in tensors_in(list(whole_of(engine).tensors())))
    engine.reload_states()
    train_together(engine, twin, 1, start=1)
    assert_same_weights(engine, twin)


class Wide(nn.Sequential):
    def __init__(self):
        super().__init__(*(nn.Linear(width, width) for width in [96] + [64] * 9 + [32] * 8))

    def forward(self, data):
        return sum(layer(data.randn(2, layer.in_features, dtype=layer.bias.dtype)).square().mean() for layer in self)


class PeakMemory(TorchDispatchMode):
    """The most bytes alive at once in storages that operators have made."""

    def __init__(self):
        super().__init__()
        self.alive, self.peak = {}, 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        given = {arg.untyped_storage().data_ptr() for arg in args if isinstance(arg, torch.Tensor)}
        if isinstance(result, torch.Tensor) and (storage := result.untyped_storage()).data_ptr() not in given:
            self.alive[torch.multiprocessing.reductions.StorageWeakRef(storage)] = storage.nbytes()
        self.alive = {ref: size for ref, size in self.alive.items() if not ref.expired()}
        self.peak = max(self.peak, sum(self.alive.values()))
        return result


class InPlace(torch.optim.Optimizer):
    """Depends on shapes, and takes no memory of its own in a step."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})
        self.stepped = []

    @torch.no_grad()
    def step(self, closure=None):
        for param in (param for group in self.param_groups for param in group["params"]):
            if not self.state[param]:
                self.state[param]["sum"] = torch.zeros_like(param)
            param.sub_(self.state[param]["sum"].add_(param.grad), alpha=0.1 / len(param))
            self.stepped.append(param.numel())


@pytest.mark.parametrize("setup", [Setup(2, "bf16", bucket=10_000), Setup(3, "bf16", bucket=100)], ids=str)
def test_work_state_and_memory_are_shared_out(setup):
    engine = train(setup.but(clip=0.1).engine(Wide, InPlace), 1)
    sizes = [param.numel() for param in Wide().parameters()]
    assert sorted(size for own in from_all_ranks(engine.basic_optimizer.stepped) for size in own) == sorted(sizes)
    assert (
        0
        < sum(tensor.nbytes for _, tensor in tensors_in(list(whole_of(engine).tensors())))
        <= 4 * (sum(sizes) / world_size() + max(sizes))
    )
    engine.backward(engine(batch(1)))
    with PeakMemory() as memory:
        engine.step()
    assert 2 * 4 * 64 * 64 <= memory.peak <= 2 * 4 * max(setup.bucket, *sizes) + 4096


@pytest.mark.slow
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_deepspeeds_own_muon_clips_its_update_as_the_docs_say(stage):
    def first_update(clip):
        config = {"optimizer": {"type": "Muon", "params": {"lr": 1.0, "torch_adam": True}}, "deepspeed_ext": {}}
        config = Setup(stage, clip=clip, bucket=10**6).config({"reduce_scatter": stage < 3}, **config)
        engine = initialize(model=(model := seeded(Wide)), model_parameters=model.parameters(), config=config)
        before = weights(engine)["0.weight"]
        with torch.compiler.set_stance("force_eager"):
            return (weights(train(engine, 1))["0.weight"] - before).norm().item(), float(engine.get_global_grad_norm())

    (twin := Setup(stage).twin(Wide)).train(1)
    limit = 1.5 * twin.norm  # which leaves the gradient alone
    (free, _), (clipped, norm) = first_update(0.0), first_update(limit)
    assert norm > limit and clipped == pytest.approx(free * limit / norm, rel=1e-3)
