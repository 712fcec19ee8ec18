"""The textbook loop under accelerate and Trainer, against one plain PyTorch process."""

import functools
import itertools
import math
import time

import accelerate
import harness
import pytest
import safetensors.torch
import torch
import transformers
from accelerate.utils import DummyOptim, DummyScheduler
from deepspeed.utils import safe_get_full_grad, safe_set_full_grad
from documents import ROOT, blocks
from harness import DEVICE, STAGES, Net, Setup, assert_close, assert_ours_ran, batch, seeded, sgd, weights
from language_models import llama
from small_model import Small, plain
from test_hugging_face import (  # noqa: F401
    engine_of,
    make_trainer,
    patched,
    plain_sgd,
    reset_frameworks,
    trained_twin,
)
from test_schedule import counting_exchanges
from torch import nn

import deepspeed_ext
from deepspeed_ext import DeepSpeedExtError
from deepspeed_ext.gradients import grad_norm

pytestmark = [pytest.mark.ranks(2), pytest.mark.filterwarnings("error:deepspeed_ext")]


def accelerator_for(setup, without=(), **config):
    reset_frameworks()
    config = setup.config(**config)
    for key in ("zero_force_ds_cpu_optimizer", *without):
        del config[key]
    return accelerate.Accelerator(deepspeed_plugin=accelerate.DeepSpeedPlugin(hf_ds_config=config))


def prepared(setup, make_optimizer=sgd, make_model=Net, **config):
    accelerator, model = accelerator_for(setup, **config), seeded(make_model)
    model, optimizer = accelerator.prepare(model, make_optimizer(model.parameters()))
    harness._engines.append(model)
    return accelerator, model, optimizer


def train(accelerator, model, optimizer, numbers, before_step=lambda: None):
    for number in numbers:
        with accelerator.accumulate(model):
            accelerator.backward(model(batch(number)))
            if accelerator.sync_gradients:
                before_step()
            optimizer.step()
            optimizer.zero_grad()


def assert_grads_like(twin, model):
    names = [name for name, param in twin.params.items() if param.grad is not None]
    found = {name: model.get_parameter(name).grad.clone().float() for name in names}
    assert_close(found, {name: twin.grad(name) for name in names}, twin.setup.precision)


@pytest.mark.parametrize("setup", [*map(Setup, STAGES), Setup(2, "fp16")], ids=str)
def test_backward_only_runs_backward_and_the_step_updates(setup):
    (accelerator, model, optimizer), twin = prepared(setup), setup.twin()
    accelerator.backward(model(batch(90)))  # for validation
    optimizer.zero_grad()
    for number in range(2):
        accelerator.backward(model(batch(number)))
        twin.backward(number)
        assert_grads_like(twin, model.module)
        twin.assert_grads(model.grads.items())
    assert model.global_steps == 0
    for each in (optimizer, twin.optimizer):
        each.param_groups[0]["lr"] = 0.3
    optimizer.step()
    twin.step()
    assert model.global_steps == 1
    twin.assert_weights(model)
    assert_ours_ran(model)


@pytest.mark.parametrize("stage", [0, 2])
@pytest.mark.parametrize("order", ["zero_grad backward step", "backward step zero_grad"])
def test_a_loop_that_steps_only_at_the_windows_end(stage, order):
    setup = Setup(stage, gas=3)
    accelerator, model, optimizer = prepared(setup)
    calls = {
        "zero_grad": lambda number: optimizer.zero_grad(),
        "backward": lambda number: accelerator.backward(model(batch(number))),
        "step": lambda number: accelerator.sync_gradients and optimizer.step(),
    }
    for number in range(6):
        with accelerator.accumulate(model):
            for name in order.split():
                calls[name](number)
    setup.twin().train(2).assert_weights(model)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("by", ["accelerator", "loss"])
def test_a_validation_gradient_is_dropped_at_any_place_in_the_window(stage, by):
    setup = Setup(stage, gas=3)
    accelerator, model, optimizer = prepared(setup)
    for number in range(6):
        train(accelerator, model, optimizer, [number])
        (accelerator if by == "accelerator" else torch.Tensor).backward(model(batch(90)))
        optimizer.zero_grad()
    setup.twin().train(2).assert_weights(model)


def test_a_validation_gradient_past_the_engine_is_not_taken_for_a_micro_batch():
    accelerator, model, optimizer = prepared(Setup(2, gas=2))
    train(accelerator, model, optimizer, [0])
    model.module(batch(90)).backward()
    with pytest.raises(DeepSpeedExtError, match=r"cannot drop the last backward pass.*engine\.probe"):
        optimizer.zero_grad()


@pytest.mark.parametrize("gas", [1, 2])
def test_many_passes_in_one_block(gas):
    setup = Setup(1, gas=gas)
    (accelerator, model, optimizer), twin = prepared(setup, make_model=Small), setup.twin(Small)
    for block in range(gas):
        with accelerator.accumulate(model):
            for number in range(5 * block, 5 * block + 5):
                accelerator.backward(plain(model, batch(number)))
                twin.backward(number, loss_of=plain)
            optimizer.step()
    twin.step()
    twin.assert_weights(model)


def test_a_long_window_that_the_program_counts_itself():
    accelerator, model, optimizer = prepared(Setup(0, gas=40), make_model=Small)
    for _ in range(40):
        accelerator.backward(plain(model, batch(0)))
    optimizer.step()
    (twin := Setup(0).twin(Small)).backward(0, loss_of=plain)
    twin.step()
    twin.assert_weights(model)


def test_a_window_is_skipped_by_zero_grad_and_a_plain_backward_is_not_divided():
    setup = Setup(2, gas=2)
    (accelerator, model, optimizer), twin = prepared(setup), setup.twin()
    train(accelerator, model, optimizer, [90])
    with accelerator.accumulate(model):
        accelerator.backward(model(batch(91)))
        optimizer.zero_grad()
    for number in range(2):
        with accelerator.accumulate(model):
            model(batch(number)).backward()
            optimizer.step()
            optimizer.zero_grad()
        twin.backward(number, divisor=1)
    twin.step()
    twin.assert_weights(model)


CLIPS = {
    "norm": lambda tools, model: tools.clip_grad_norm_(model.parameters(), 0.01),
    "some": lambda tools, model: tools.clip_grad_norm_(model.blocks.parameters(), 0.01),
    "largest": lambda tools, model: tools.clip_grad_norm_(model.parameters(), 0.01, math.inf),
    "value": lambda tools, model: tools.clip_grad_value_(model.parameters(), 0.1),
}


@pytest.mark.parametrize("setup", [*(Setup(stage, gas=2) for stage in STAGES), Setup(3, "fp16", offload=True)], ids=str)
@pytest.mark.parametrize(
    "kind", [kind if kind == "norm" else pytest.param(kind, marks=pytest.mark.slow) for kind in CLIPS]
)
def test_clipping_clips_and_returns_this_updates_norm(setup, kind):
    (accelerator, model, optimizer), twin = prepared(setup), setup.twin()

    def clip():
        found, expected = CLIPS[kind](accelerator, model.module), CLIPS[kind](torch.nn.utils, twin.model)
        assert found is expected is None or found.item() == pytest.approx(expected.item(), rel=0.01)
        assert_grads_like(twin, model.module)

    for update in range(2):
        numbers = range(update * setup.gas, (update + 1) * setup.gas)
        for number in numbers:
            twin.backward(number)
        train(accelerator, model, optimizer, numbers, clip)
        twin.step()
    twin.assert_weights(model)


@pytest.mark.parametrize("setup", [Setup(0), Setup(1, gas=2), Setup(2, "fp16"), Setup(3, gas=2)], ids=str)
def test_clipping_counts_the_parameters_that_the_optimizer_lacks(setup):
    def for_the_last_layer(params):
        return sgd(list(params)[-2:])

    accelerator, model, optimizer = prepared(setup, for_the_last_layer, Small)
    twin = setup.twin(Small, for_the_last_layer)
    for number in range(2 * setup.gas):
        with accelerator.accumulate(model):
            accelerator.backward(plain(model, batch(number)))
            twin.backward(number, loss_of=plain)
            if accelerator.sync_gradients:
                found = accelerator.clip_grad_norm_(model.parameters(), 0.05).item()
                expected = torch.nn.utils.clip_grad_norm_(twin.params.values(), 0.05).item()
                assert found == pytest.approx(expected, rel=0.005)
                optimizer.step()
                twin.step()
                model.zero_grad()
                twin.model.zero_grad()
    twin.assert_weights(model)


@pytest.mark.parametrize("stage", [0, 2])
def test_clipping_at_every_micro_batch_and_step_hooks_once(stage):
    setup, calls = Setup(stage, gas=2), []
    (accelerator, model, optimizer), twin = prepared(setup), setup.twin()
    model.register_step_hook(lambda engine: calls.append(engine.grads.global_norm()))
    for number in range(2):
        with accelerator.accumulate(model):
            accelerator.backward(model(batch(number)))
            accelerator.clip_grad_norm_(model.parameters(), 0.1)
            accelerator.clip_grad_norm_(model.parameters(), 0.2)
            optimizer.step()
        twin.backward(number)
        norm = torch.nn.utils.clip_grad_norm_(twin.model.parameters(), 0.1)
    twin.step()
    assert calls == [pytest.approx(norm.item(), rel=1e-4)]
    twin.assert_weights(model)


@pytest.mark.parametrize(
    ("in_config", "own", "limit"),
    [(None, "norm", 3), ("auto", "norm", 3), ("auto", "value", 0), (2.0, "norm", 2), (None, None, 1)],
)
def test_only_a_number_in_the_config_clips_again(in_config, own, limit):
    config = {"gradient_clipping": in_config} if in_config else {"without": ["gradient_clipping"]}
    (accelerator, model, optimizer), twin = prepared(Setup(2), **config), Setup(2, clip=limit).twin()
    accelerator.backward(10 * model(batch(0)))
    if own:
        getattr(accelerator, f"clip_grad_{own}_")(model.parameters(), 3 if own == "norm" else 1000)
    optimizer.step()
    twin.backward(0, divisor=0.1)
    twin.step()
    assert twin.norm > 3
    twin.assert_weights(model)


@pytest.mark.parametrize("setup", [*map(Setup, STAGES), Setup(0, "fp16"), Setup(1, gas=2)], ids=str)
def test_clipping_costs_no_pass_and_no_exchange(setup, monkeypatch):
    costs, passes, measure = [], [], grad_norm.measure
    monkeypatch.setattr(grad_norm, "measure", lambda *arguments: passes.append(None) or measure(*arguments))
    for clips in (False, True):
        accelerator, model, _ = loop = prepared(setup.but(clip=0.5))
        clip = functools.partial(accelerator.clip_grad_norm_, list(model.parameters()), 0.5) if clips else list
        train(*loop, range(6), clip)
        passes.clear()
        with counting_exchanges() as exchanges, harness.Traffic() as traffic:
            train(*loop, range(6, 6 + setup.gas), clip)
        costs.append((len(exchanges), len(passes), traffic.calls))
    assert costs[1][:2] == (costs[0][0], 1) == costs[0][:2] and costs[1][2] <= costs[0][2]


def rank_0_reads(model):
    """Alone, and late, so that the other rank is ahead."""
    if harness.rank() == 0:
        time.sleep(0.05)
        return {
            "whole": model.module.embed.weight.grad.clone().float(),
            "norm": torch.tensor(model.grads.global_norm()),
        }


BEFORE_CLIPPING = {
    "nothing": lambda param: None,
    "an edit": lambda param: param.grad.mul_(3),
    "an edit of .data": lambda param: param.grad.data.mul_(3),
    "an assignment": lambda param: setattr(param, "grad", 3 * param.grad),
    "safe_set_full_grad": lambda param: safe_set_full_grad(param, 3 * safe_get_full_grad(param)),
}


@pytest.mark.parametrize("setup", [Setup(0), Setup(1), Setup(2, "fp16"), Setup(3)], ids=str)
def test_reads_and_edits_around_clipping_that_needs_no_other_rank(setup):
    (accelerator, model, optimizer), twin = prepared(setup), setup.twin()

    def assert_rank_0_reads_the_twins():
        if (found := rank_0_reads(model)) is not None:
            norm = torch.nn.utils.get_total_norm([each.grad for each in twin.params.values() if each.grad is not None])
            assert_close(found, {"whole": twin.grad("embed.weight"), "norm": norm}, setup.precision)

    for number, way in enumerate(way for each in BEFORE_CLIPPING for way in ("nothing", each)):
        accelerator.backward(model(batch(number)))
        twin.backward(number)
        BEFORE_CLIPPING[way](model.module.gain)
        twin.params["gain"].grad *= 1 if way == "nothing" else 3
        assert_rank_0_reads_the_twins()
        norm = accelerator.clip_grad_norm_(model.parameters(), 0.1)
        assert_close({"norm": norm}, {"norm": nn.utils.clip_grad_norm_(twin.params.values(), 0.1)}, setup.precision)
        assert_rank_0_reads_the_twins()
        if number % 3 == 2:
            for each in (model.module.gain, twin.params["gain"]):
                each.grad.data.add_(0.5)
        optimizer.step()
        twin.step()
    twin.assert_weights(model)


def test_a_rank_that_clips_alone_gets_a_named_error_and_nothing_is_updated():
    accelerator, model, _ = loop = prepared(Setup(2))
    clip = functools.partial(accelerator.clip_grad_norm_, list(model.parameters()), 1000)
    train(*loop, range(2), clip)
    with pytest.raises(DeepSpeedExtError, match="rank 0 went to clip the gradients"):
        train(*loop, [2], clip if harness.rank() == 0 else list)
    Setup(2).twin().train(2).assert_weights(model)


@pytest.mark.parametrize("stage", [0, 3])
def test_zero_grad_in_place_of_a_windows_last_pass_drops_the_window(stage):
    setup = Setup(stage, gas=2)
    accelerator, model, optimizer = prepared(setup)
    train(accelerator, model, optimizer, [90])
    with accelerator.accumulate(model):
        optimizer.zero_grad()
    train(accelerator, model, optimizer, range(2))
    setup.twin().train(1).assert_weights(model)


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_the_model_its_optimizer_and_the_scheduler_are_prepared_one_by_one(stage, shared_path):
    setup = Setup(stage, gas=2)
    accelerator = accelerator_for(setup)
    model = accelerator.prepare(seeded(Net))
    optimizer = accelerator.prepare(sgd(model.parameters()))
    scheduler = accelerator.prepare(torch.optim.lr_scheduler.StepLR(optimizer, 100))
    harness._engines.append(model)
    for number in range(4):
        train(accelerator, model, optimizer, [number])
        scheduler.step()
        if number == 1:
            accelerator.save_state(shared_path)
    setup.twin().train(2).assert_weights(model)
    assert model.global_steps == 2 and scheduler.get_last_lr() == [0.1] and scheduler.scheduler.last_epoch == 4
    accelerator.load_state(shared_path)
    train(accelerator, model, optimizer, [2, 3])
    setup.twin().train(2).assert_weights(model)


@pytest.mark.parametrize(("stage", "loader_first"), [(1, True), (2, False), (3, False)])
def test_an_automatic_batch_size_comes_from_a_loader_in_any_call_up_to_the_optimizers(stage, loader_first):
    accelerator = accelerator_for(Setup(stage), train_micro_batch_size_per_gpu="auto", train_batch_size="auto")
    loaders = [torch.utils.data.DataLoader(range(12), batch_size=3)]
    if loader_first:
        accelerator.prepare(loaders.pop())
    model = accelerator.prepare(seeded(Net))
    results = accelerator.prepare(sgd(model.parameters()), *loaders)
    harness._engines.append(model)
    train(accelerator, model, results[0] if loaders else results, [0])
    assert (model.train_micro_batch_size_per_gpu(), model.train_batch_size()) == (3, 6)
    Setup(stage).twin().train(1).assert_weights(model)


def test_safe_set_full_grad_after_clipping_does_not_overflow():
    (accelerator, model, optimizer), twin = prepared(Setup(2, "fp16")), Setup(2, "fp16").twin()
    accelerator.backward(model(batch(0)))
    twin.backward(0)
    for tools, params in ((accelerator, model.parameters()), (nn.utils, twin.params.values())):
        tools.clip_grad_norm_(params, 0.001)
    safe_set_full_grad(model.module.gain, twin.params["gain"].grad.fill_(2) * model.optimizer.loss_scale)
    assert_grads_like(twin, model.module)
    optimizer.step()
    twin.step()
    twin.assert_weights(model)


@pytest.mark.parametrize("stage", [0, 2])
@pytest.mark.parametrize("by", ["norm", "value"])
def test_an_overflow_skips_the_update_and_the_scheduler(stage, by):
    setup = Setup(stage, "fp16")
    accelerator = accelerator_for(setup, fp16={"enabled": True, "initial_scale_power": 7, "hysteresis": 1})
    optimizer = sgd((model := seeded(Net)).parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 100)
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
    harness._engines.append(model)
    seen = []
    for factor in (1e6, 1):
        accelerator.backward(factor * model(batch(0)))
        norm = getattr(accelerator, f"clip_grad_{by}_")(model.parameters(), 50)
        assert by == "value" or norm.isinf() == (factor > 1)
        optimizer.step()
        scheduler.step()
        seen.append((accelerator.optimizer_step_was_skipped, scheduler.state_dict()["last_epoch"]))
    assert seen == [(True, 0), (False, 2)]
    setup.twin().train(1).assert_weights(model)
    assert model.skipped_steps == 1


@pytest.mark.parametrize(("stage", "by"), [(0, "norm"), (2, "some"), (3, "norm"), (0, "hook"), (3, "hook")])
def test_the_loss_scale_falls_when_the_program_drops_an_overflow(stage, by):
    setup = Setup(stage, "fp16")
    accelerator, model, optimizer = prepared(setup, fp16={"enabled": True, "initial_scale_power": 8, "hysteresis": 1})
    if by == "hook":
        model.register_step_hook(lambda engine: engine.grads.global_norm() < 100 or engine.grads.discard())
    for factor in (1e6, 1):
        accelerator.backward(factor * model(batch(0)))
        params = (model.module.blocks if by == "some" else model).parameters()
        if by == "hook" or accelerator.clip_grad_norm_(params, 100).isfinite():
            optimizer.step()
        optimizer.zero_grad()
        assert model.optimizer.loss_scale == 128
    setup.twin().train(1).assert_weights(model)


OPTIMIZERS = {
    "SGD": sgd,
    "AdamW": functools.partial(torch.optim.AdamW, lr=0.01, betas=(0.5, 0.9), eps=1e-3),
    "Adafactor": functools.partial(torch.optim.Adafactor, lr=0.1),
}


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.slow
def test_offload_keeps_the_programs_optimizer_and_its_schedule_through_a_resume(stage, name, shared_path):
    setup = Setup(stage, offload=True)
    twin = setup.twin(Small, OPTIMIZERS[name])
    expected = torch.optim.lr_scheduler.ExponentialLR(twin.optimizer, 0.8)
    for numbers in (range(2), range(2, 4)):
        accelerator, model = accelerator_for(setup), seeded(Small)
        own = OPTIMIZERS[name](model.parameters())
        model, optimizer, scheduler = accelerator.prepare(model, own, torch.optim.lr_scheduler.ExponentialLR(own, 0.8))
        harness._engines.append(model)
        if numbers.start:
            accelerator.load_state(shared_path)
        for number in numbers:
            accelerator.backward(regularised(model, batch(number)))
            optimizer.step()
            scheduler.step()
            twin.backward(number, loss_of=regularised)
            twin.step()
            for _ in range(accelerator.num_processes):  # as accelerate does
                expected.step()
        accelerator.save_state(shared_path)
        accelerator.wait_for_everyone()
    twin.assert_weights(model)


def regularised(model, data):
    """So that every parameter has a gradient."""
    return plain(model, data) * getattr(model, "module", model).temperature.sum()


@pytest.mark.slow
@pytest.mark.parametrize("stage", [2, 3])
def test_a_checkpoint_of_the_optimizer_that_accelerate_would_have_chosen_resumes(stage, shared_path):
    setup, adamw = Setup(stage, offload=True), OPTIMIZERS["AdamW"]
    deepspeed_ext.unpatch()
    train(*(stock := prepared(setup, adamw)), range(2))
    stock[0].save_state(shared_path)
    train(*stock, range(2, 4))
    deepspeed_ext.patch()
    accelerator, model, optimizer = prepared(setup, adamw)
    accelerator.load_state(shared_path)
    train(accelerator, model, optimizer, range(2, 4))
    assert_close(*({n: w for n, w in weights(each).items() if "unused" not in n} for each in (model, stock[1])))


def pair():
    return nn.ModuleList([Small(), Small()])


def chained(models, data):
    return models[1](models[0](data.randn(2, 6))).float().square().mean()


def assert_pair_like(twin, models):
    found = {f"{i}.{name}": weight for i, model in enumerate(models) for name, weight in weights_of(model).items()}
    assert_close(found, {name: param.detach() for name, param in twin.params.items()}, twin.setup.precision)


@torch.no_grad()
def weights_of(model):
    params = getattr(model, "module", model).named_parameters()
    return {name: deepspeed_ext.full_param(param).float().clone() for name, param in params}


@pytest.mark.parametrize(
    ("setup", "how"),
    [
        (Setup(3, gas=2), "one call"),
        (Setup(2, gas=2), "models first"),
        *(pytest.param(Setup(stage, gas=2), "one optimizer", marks=pytest.mark.slow) for stage in (0, 2, 3)),
        *(pytest.param(setup, "two calls", marks=pytest.mark.slow) for setup in (Setup(1, gas=2), Setup(2, "fp16", 2))),
    ],
    ids=str,
)
def test_one_loss_trains_two_models_and_they_resume(setup, how, shared_path):
    twin = setup.but(clip=0.05).twin(pair)
    for numbers in (range(2), range(2, 4)):
        accelerator, (first, second) = accelerator_for(setup), seeded(pair)
        if how == "one optimizer":
            *models, optimizer = accelerator.prepare(first, second, sgd([*first.parameters(), *second.parameters()]))
            optimizers = [optimizer]
        elif how == "models first":
            models = accelerator.prepare(first, second)
            optimizers = accelerator.prepare(sgd(second.parameters()), sgd(first.parameters()))
        elif how == "one call":
            *models, a, b = accelerator.prepare(first, second, sgd(second.parameters()), sgd(first.parameters()))
            optimizers = [a, b]
        else:
            models, optimizers = zip(
                *(accelerator.prepare(m, sgd(m.parameters())) for m in (first, second)), strict=True
            )
        harness._engines += {deepspeed_ext.get_engine(model): None for model in models}
        if numbers.start:
            accelerator.load_state(shared_path)
        for number in numbers:
            with accelerator.accumulate(*models):
                accelerator.backward(chained(models, batch(number)))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(itertools.chain(*(model.parameters() for model in models)), 0.05)
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad()
            twin.backward(number, loss_of=chained)
        twin.step()
        accelerator.save_state(shared_path)
        accelerator.wait_for_everyone()
    assert twin.norm > 0.05
    assert_pair_like(twin, models)
    if how == "one optimizer":
        assert_close({k: v.to(DEVICE).float() for k, v in accelerator.get_state_dict(first).items()}, weights_of(first))


@pytest.mark.parametrize("setup", [Setup(0, gas=2), Setup(2, gas=3), Setup(3)], ids=str)
@pytest.mark.parametrize("generator_first", [False, True])
@pytest.mark.pairwise
def test_a_gan(setup, generator_first):
    accelerator, models, twin = accelerator_for(setup), seeded(pair), setup.twin(pair)
    *models, for_generator, for_critic = accelerator.prepare(*models, *(sgd(each.parameters()) for each in models))
    harness._engines += models
    turns = [(lambda data: plain(models[1], data), for_critic), (lambda data: chained(models, data), for_generator)]
    for number in range(2 * setup.gas):
        with accelerator.accumulate(*models):
            for loss_of, optimizer in turns[::-1] if generator_first else turns:
                optimizer.zero_grad()
                accelerator.backward(loss_of(batch(number)))
                optimizer.step()
        for turn in (0, 1) if generator_first else (1, 0):
            twin.model[1 - turn].requires_grad_(False)
            twin.backward(number, loss_of=(lambda both, data: plain(both[1], data)) if turn else chained)
            twin.model.requires_grad_(True)
            if accelerator.sync_gradients:
                waiting = {param: param.grad for param in twin.model[1 - turn].parameters()}
                twin.model[1 - turn].zero_grad()
                twin.optimizer.step()
                for param in twin.model.parameters():
                    param.grad = waiting.get(param)
    assert_pair_like(twin, models)


@pytest.mark.parametrize("setup", [Setup(2), Setup(2, "bf16"), Setup(3)], ids=str)
def test_a_teacher_and_a_loss_need_no_optimizer(setup, shared_path):
    accelerator, (teacher, student), twin = accelerator_for(setup), seeded(pair), setup.twin(pair)
    teacher, criterion, student, optimizer = accelerator.prepare(
        teacher.requires_grad_(False), nn.MSELoss(), student, sgd(student.parameters())
    )
    harness._engines += [teacher, student]

    def loss_of(models, data):
        return criterion(models[1](data.randn(2, 6)), models[0](data.randn(2, 6)).detach())

    accelerator.backward(loss_of([teacher, student], batch(0)))
    optimizer.step()
    twin.backward(0, loss_of=loss_of)
    twin.step()
    accelerator.save_state(shared_path)
    accelerator.wait_for_everyone()
    teacher.module.first.weight.zero_()
    accelerator.load_state(shared_path)
    assert_pair_like(twin, [teacher, student])
    assert accelerator.deepspeed_config["zero_optimization"]["stage"] == setup.stage


def test_an_optimizer_that_is_prepared_before_its_model_gets_a_named_error():
    accelerator, model = accelerator_for(Setup(2)), Net()
    optimizer = accelerator.prepare(sgd(model.parameters()))
    with pytest.raises(DeepSpeedExtError, match="Prepare them together"):
        accelerator.prepare(model)
    harness._engines.append(accelerator.prepare(model, optimizer)[0])


def test_two_optimizers_for_one_model_are_refused():
    model = Small()
    with pytest.raises(DeepSpeedExtError, match=r"Argument 3 of prepare.*parameter groups"):
        accelerator_for(Setup(2)).prepare(model, sgd(model.first.parameters()), sgd(model.second.parameters()))


def test_the_configs_optimizer_and_scheduler_take_each_models_own_rate():
    config = {
        "optimizer": {"type": "AdamW", "params": {"lr": "auto", "torch_adam": True}},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": "auto", "warmup_num_steps": "auto"}},
    }
    results = []
    for together in (False, True):
        deepspeed_ext.patch() if together else deepspeed_ext.unpatch()
        arguments = []
        for model, rate in zip(seeded(pair), (0.01, 0.03), strict=True):
            optimizer = DummyOptim(model.parameters(), lr=rate)
            arguments.append((model, optimizer, DummyScheduler(optimizer, warmup_num_steps=3)))
        if together:
            both = (accelerator := accelerator_for(Setup(2), **config)).prepare(*arguments[0], *arguments[1])
        for index, own in enumerate(arguments):
            if together:
                model, optimizer, scheduler = both[3 * index : 3 * index + 3]
            else:
                model, optimizer, scheduler = (accelerator := accelerator_for(Setup(2), **config)).prepare(*own)
            harness._engines.append(model)
            for number in range(3):
                accelerator.backward(regularised(model, batch(number)))
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            results.append(weights(model) | {"rate": torch.tensor(scheduler.get_last_lr())})
    assert_close(results[2], results[0])
    assert_close(results[3], results[1])


@pytest.mark.parametrize(("gas", "passes"), [(2, 8), (None, 32)], ids=["in accumulate", "outside"])
def test_a_loop_with_no_step_gets_a_named_error(gas, passes):
    accelerator, model, optimizer = prepared(Setup(0, gas=gas or 1), make_model=Small)
    with pytest.raises(DeepSpeedExtError, match=r"Add optimizer\.step\(\) after accelerator\.backward"):
        for number in range(100):
            with accelerator.accumulate(model) if gas else torch.enable_grad():
                accelerator.backward(plain(model, batch(number)))
                optimizer.zero_grad()
    assert number == passes


def test_evaluation_before_training_and_long_sums_after_a_step_are_no_error():
    accelerator, model, optimizer = prepared(Setup(0), make_model=Small)
    model.eval()
    for number in range(40):
        accelerator.backward(plain(model, batch(number)))
        optimizer.zero_grad()
    model.train()
    for passes in (32, 40):
        for number in range(passes):
            accelerator.backward(plain(model, batch(number)) / passes)
        optimizer.step()
    assert model.global_steps == 2


@pytest.mark.filterwarnings("ignore:deepspeed_ext")
@pytest.mark.parametrize("why", ["unpatch", "unpatch later", "own path"])
def test_elsewhere_backward_still_updates(why):
    if why == "unpatch":
        deepspeed_ext.unpatch()
    own_path = {"zero": {"zero_quantized_nontrainable_weights": True}, "deepspeed_ext": {}} if why == "own path" else {}
    accelerator, model, optimizer = prepared(Setup(2), **own_path)
    if why == "unpatch later":
        deepspeed_ext.unpatch()
    accelerator.backward(model(batch(0)))
    assert model.global_steps == 1
    optimizer.step()
    Setup(2).twin().train(1).assert_weights(model)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:deepspeed_ext")
def test_deepspeeds_own_path_gets_deepspeeds_optimizer_for_offload():
    own_path = {"zero": {"zero_quantized_nontrainable_weights": True}, "deepspeed_ext": {}}
    accelerator, model, _ = prepared(Setup(2, offload=True), torch.optim.AdamW, **own_path)
    accelerator.backward(model(batch(0)))
    assert model.global_steps == 1 and type(model.basic_optimizer).__name__ == "DeepSpeedCPUAdam"


def test_an_accelerate_that_lacks_what_we_rely_on_is_named(monkeypatch):
    accelerator = accelerator_for(Setup(2))
    monkeypatch.delattr(accelerator, "deepspeed_engine_wrapped")
    with pytest.raises(DeepSpeedExtError, match="relies on deepspeed_engine_wrapped, which accelerate"):
        accelerator.prepare(Small())


@pytest.mark.parametrize("stage", [pytest.param(0, marks=pytest.mark.slow), 3])
def test_trainers_callback_sees_and_edits_the_clipped_gradient(stage, shared_path):
    setup, name, seen, expected, norms = Setup(stage, gas=2, clip=0.5), "model.norm.weight", [], [], []

    class Callback(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *arguments, model, **others):
            seen.append(model.get_parameter(name).grad.clone())
            torch.testing.assert_close(deepspeed_ext.get_engine(model).grads.full(name), seen[-1])
            model.get_parameter(name).grad.zero_()

    def edit(twin):
        norms.append(torch.nn.utils.clip_grad_norm_(twin.params.values(), 0.5).item())
        expected.append(twin.params[name].grad.clone())
        twin.params[name].grad.zero_()

    (trainer := make_trainer(setup, llama, shared_path, 2, [Callback()], logging_steps=1)).train()
    trained_twin(setup, 2, edit=edit, make_optimizer=plain_sgd).assert_weights(engine_of(trainer.model))
    assert_close(dict(enumerate(seen)), dict(enumerate(expected)))
    logged = [entry["grad_norm"] for entry in trainer.state.log_history if "grad_norm" in entry]
    assert logged == pytest.approx(norms, rel=1e-4) and min(norms) > 0.5


@pytest.mark.slow
def test_the_readmes_program_trains_and_saves(shared_path, monkeypatch):
    monkeypatch.chdir(shared_path)
    reset_frameworks()
    exec(blocks(ROOT / "README.md", "python")[0].code, names := {})
    engine = engine_of(names["model"])
    assert engine.global_steps == 3 and engine.zero_optimization_stage() == 3
    torch.distributed.barrier()
    saved = safetensors.torch.load_file("trained/model.safetensors")["transformer.wte.weight"]
    assert torch.equal(saved, engine.module.lm_head.weight.detach().clone().cpu())
