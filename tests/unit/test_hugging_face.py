"""Unmodified accelerate, Trainer and PEFT, after `patch()`."""

import contextlib
import json
import os

import accelerate
import deepspeed
import harness
import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate.state import AcceleratorState, GradientState
from deepspeed.utils import groups
from harness import (
    DEVICE,
    Batch,
    FewerRanks,
    Setup,
    Traffic,
    assert_close,
    assert_identical,
    assert_ours_ran,
    batch,
    rank,
    seeded,
    sgd,
    weights,
    world_size,
)
from language_models import llama, qwen3_moe, tokens

import deepspeed_ext
from deepspeed_ext import DeepSpeedExtError
from deepspeed_ext.integrations.transformers import StepHookCallback

pytestmark = pytest.mark.ranks(2)
EMBEDDING = "model.embed_tokens.weight"


def reset_frameworks():
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    transformers.integrations.deepspeed.unset_hf_deepspeed_config()
    if DEVICE.type == "cpu":
        accelerate.PartialState(cpu=True)


@contextlib.contextmanager
def patched_frameworks():
    environment, stock = dict(os.environ), deepspeed.initialize
    assert stock is not deepspeed_ext.initialize
    deepspeed_ext.patch()
    deepspeed_ext.patch()
    try:
        yield
    finally:
        deepspeed_ext.unpatch()
        assert deepspeed.initialize is stock
        reset_frameworks()
        os.environ.clear()
        os.environ.update(environment)


@pytest.fixture(autouse=True)
def patched():
    with patched_frameworks():
        yield


def engine_of(model):
    harness._engines.append(engine := deepspeed_ext.get_engine(model))
    return engine


def lm_loss(model, data):
    return model(input_ids=tokens(data), labels=tokens(data)).loss


def accelerated(setup, make_model=llama):
    reset_frameworks()
    accelerator = accelerate.Accelerator(deepspeed_plugin=accelerate.DeepSpeedPlugin(hf_ds_config=setup.config()))
    model = seeded(make_model)
    return accelerator, *accelerator.prepare(model, sgd(model.parameters())), engine_of(model)


def run_loop(accelerator, model, optimizer, numbers, zero_at_top=False):
    for number in numbers:
        with accelerator.accumulate(model):
            for owner in (optimizer, model, model.module) if zero_at_top else ():
                owner.zero_grad()
            accelerator.backward(lm_loss(model, batch(number)))
            optimizer.step()
            for owner in () if zero_at_top else (optimizer, model, model.module):
                owner.zero_grad()


def trained_twin(setup, updates, make_model=llama, edit=lambda twin: None, make_optimizer=sgd):
    twin = setup.twin(make_model, make_optimizer)
    for update in range(updates):
        for number in range(update * setup.gas, (update + 1) * setup.gas):
            twin.backward(number, loss_of=lm_loss)
        edit(twin)
        twin.step()
    return twin


@pytest.mark.parametrize("setup", [Setup(2, gas=8, offload=True), Setup(0, gas=2), Setup(1, gas=2)], ids=str)
def test_both_loop_orders_give_identical_weights(setup):
    results = []
    for zero_at_top in (True, False):
        accelerator, model, optimizer, engine = accelerated(setup)
        run_loop(accelerator, model, optimizer, range(2 * setup.gas), zero_at_top)
        results.append(weights(engine))
    assert_identical(*results)
    trained_twin(setup, 2).assert_weights(engine)
    assert_ours_ran(engine)


@pytest.mark.parametrize("stage", [2, 3])
def test_collective_counts_with_and_without_sync_at_the_step(stage):
    calls = {}
    for gas, sync in [(1, None), (4, None), (4, "step")]:
        setup = Setup(stage, gas=gas, sync=sync, bucket=10**6, persist_below=10**6)
        accelerator, model, optimizer, engine = accelerated(setup)
        run_loop(accelerator, model, optimizer, range(gas))
        with Traffic() as traffic:
            run_loop(accelerator, model, optimizer, range(gas, 2 * gas))
        calls[gas, sync] = traffic.calls
        trained_twin(setup, 2).assert_weights(engine)
    per_reduction = 1 if stage == 3 and DEVICE.type != "cpu" else 2  # a reduce-scatter, or a call for each owner
    assert calls[1, None] == calls[4, "step"] == calls[4, None] - 3 * per_reduction


def test_coalescing_around_accelerator_backward():
    setup = Setup(2, gas=3)
    accelerator, model, optimizer, engine = accelerated(setup)
    with engine.coalesce_grad_reduction():
        run_loop(accelerator, model, optimizer, range(3))
    trained_twin(setup, 1).assert_weights(engine)


@pytest.mark.parametrize("stage", [1, 3])
def test_a_probe_in_mid_window_saving_resuming_and_unwrapping(stage, shared_path):
    setup = Setup(stage, gas=2, sync="step")
    accelerator, model, optimizer, engine = accelerated(setup)
    run_loop(accelerator, model, optimizer, [0])
    accelerator.sync_gradients = True
    with engine.probe(EMBEDDING) as probe:
        accelerator.backward(lm_loss(model, batch(70)))
    expected = setup.twin(llama)
    expected.backward(70, loss_of=lm_loss, divisor=1)
    assert_close(dict(probe.grads.items()), {EMBEDDING: expected.grad(EMBEDDING)})
    run_loop(accelerator, model, optimizer, [1])
    accelerator.save_state(shared_path)
    assert accelerator.unwrap_model(model) is engine.module

    accelerator, model, optimizer, engine = accelerated(setup)
    accelerator.load_state(shared_path)
    run_loop(accelerator, model, optimizer, [2, 3])
    trained_twin(setup, 2).assert_weights(engine)


class InOrder(transformers.Trainer):
    """Gives each rank the micro-batches that the twin expects."""

    def _get_train_sampler(self, *arguments):
        return torch.utils.data.SequentialSampler(self.train_dataset)


def make_trainer(setup, make_model, folder, steps, callbacks=(), zero_init=False, config=None, **arguments):
    reset_frameworks()
    reference = seeded(make_model)
    path = folder / f"config{rank()}.json"
    path.write_text(json.dumps((config or setup.config()) | {"train_micro_batch_size_per_gpu": "auto"}))
    arguments = {"save_strategy": "no", "report_to": "none", "optim": "sgd", **arguments}
    arguments = transformers.TrainingArguments(
        folder,
        deepspeed=str(path),
        use_cpu=DEVICE.type == "cpu",
        max_steps=steps,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=setup.gas,
        max_grad_norm=setup.clip,
        learning_rate=0.1,
        lr_scheduler_type="constant",
        disable_tqdm=True,
        **arguments,
    )
    model = reference
    if zero_init:
        model = make_model(lambda build: partitioned(build, path))
        with deepspeed.zero.GatheredParameters(list(model.parameters()), modifier_rank=0):
            model.load_state_dict(reference.state_dict())
    rows = [
        row.cpu() for number in range(12) for other in range(world_size()) for row in tokens(Batch((number, other)))
    ]
    return InOrder(
        model, arguments, train_dataset=[{"input_ids": r, "labels": r} for r in rows], callbacks=list(callbacks)
    )


def partitioned(build, path):
    config = json.loads(path.read_text()) | {"train_micro_batch_size_per_gpu": 2}
    with deepspeed.zero.Init(config_dict_or_path=config, dtype=torch.float32):
        return build()


def plain_sgd(params):
    return torch.optim.SGD(params, lr=0.1)


@pytest.mark.parametrize("setup", [Setup(2, gas=2, clip=0.5), Setup(3, gas=2, clip=0.5, sync="step")], ids=str)
def test_masking_embedding_rows_under_trainer_and_resuming(setup, shared_path):
    calls = []

    def mask(engine):
        calls.append(engine.global_steps)
        engine.grads.set(EMBEDDING, engine.grads.full(EMBEDDING) * (torch.arange(32, device=DEVICE) >= 20)[:, None])

    def trainer_for(steps):
        return make_trainer(
            setup, llama, shared_path, steps, [StepHookCallback(mask)], save_strategy="steps", save_steps=2
        )

    trainer_for(2).train()
    (trainer := trainer_for(3)).train(resume_from_checkpoint=True)
    engine = engine_of(trainer.model)
    assert calls == [0, 1, 2] and not engine._training.updater.step_hooks
    twin = trained_twin(setup, 3, edit=lambda twin: twin.params[EMBEDDING].grad[:20].zero_(), make_optimizer=plain_sgd)
    twin.assert_weights(engine)
    assert_identical(weights(engine)[EMBEDDING][:20], seeded(llama).get_parameter(EMBEDDING)[:20].to(DEVICE))
    assert engine._training.settings.sync == setup.sync


@pytest.mark.parametrize("setup", [Setup(2), Setup(3, offload=True)], ids=str)
def test_trainer_keeps_the_programs_optimizer_and_scheduler_through_a_resume(setup, shared_path):
    def scheduled(params):
        return (optimizer := sgd(params)), torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    for steps in (2, 4):
        trainer = make_trainer(setup, llama, shared_path, steps, save_strategy="steps", save_steps=2)
        trainer.optimizer, trainer.lr_scheduler = scheduled(trainer.model.parameters())  # as `optimizers=` does
        trainer.train(resume_from_checkpoint=steps > 2)
    twin = setup.twin(llama)
    twin.optimizer, scheduler = scheduled(twin.model.parameters())
    for number in range(4):
        twin.backward(number, loss_of=lm_loss)
        twin.step()
        scheduler.step()
    twin.assert_weights(engine_of(trainer.model))


@pytest.mark.slow
@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [2, 3])
def test_trainer_resumes_what_one_rank_has_saved(stage, shared_path):
    def trainer_for(steps):
        return make_trainer(Setup(stage), llama, shared_path, steps, save_strategy="steps", save_steps=2)

    (first := trainer_for(3)).train()
    engine = engine_of(first.model)
    expected, groups.mpu = weights(engine), FewerRanks()

    def two_groups(params):  # as Trainer's
        params = list(params)
        return plain_sgd([{"params": [p for p in params if (p.dim() > 1) == decays]} for decays in (True, False)])

    alone = Setup(stage).engine(llama, two_groups, mpu=groups.mpu)
    alone.load_checkpoint(shared_path / "checkpoint-2")
    alone.save_checkpoint(shared_path / ["checkpoint-2", "unused"][rank()])
    groups.mpu = None
    (trainer := trainer_for(3)).train(resume_from_checkpoint=str(shared_path / "checkpoint-2"))
    assert engine_of(trainer.model).loaded_checkpoint_dp_world_size == 1
    assert_close(weights(engine_of(trainer.model)), expected)


def test_the_monitor_reaches_trainers_reporting(shared_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator  # which gpu-check lacks

    setup, path = Setup(3), shared_path / "grads.jsonl"
    config = setup.config(ext={"monitor": {"every": 2, "path": str(path)}})
    trainer = make_trainer(setup, llama, shared_path, 4, config=config, report_to="tensorboard", logging_steps=1)
    trainer.train()
    dist.barrier()
    expected = [
        (record["step"], record["norm"][EMBEDDING]) for record in map(json.loads, path.read_text().splitlines())
    ]
    assert [step for step, _ in expected] == [2, 4]
    (events,) = shared_path.rglob("events.out.*")
    scalars = EventAccumulator(str(events)).Reload().Scalars
    assert [(e.step, e.value) for e in scalars(f"train/grads/norm/{EMBEDDING}")] == [pytest.approx(e) for e in expected]
    assert [event.step for event in scalars("train/loss")] == [1, 2, 3, 4]
    if rank() == 0:
        assert [entry["step"] for entry in trainer.state.log_history if "grads/global_norm" in entry] == [2, 4]


def lora_on_experts(build=lambda make: make()):
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    return peft.get_peft_model(
        build(qwen3_moe), peft.LoraConfig(r=2, target_parameters=targets, init_lora_weights=False)
    )


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize("zero_init", [False, True])
@pytest.mark.parametrize("zero", [{}, {"stage3_param_persistence_threshold": 0}], ids=["default", "all partitioned"])
@pytest.mark.pairwise
@pytest.mark.filterwarnings("error:deepspeed_ext")
def test_lora_on_fused_experts(zero_init, zero, shared_path):
    setup, seen, expected = Setup(3, clip=1.0), [], []
    callback = StepHookCallback(lambda engine: seen.append(dict(engine.grads.items())))
    config = {"zero_optimization": {"stage": 3, **zero}, "zero_allow_untested_optimizer": True}
    trainer = make_trainer(setup, lora_on_experts, shared_path, 3, [callback], zero_init, config)
    trainer.train()
    engine = engine_of(trainer.model.get_base_model())

    def note(twin):
        expected.append({name: grad.clone() for name, grad in twin.grads().items()})

    trained_twin(setup, 3, lora_on_experts, note, plain_sgd).assert_weights(engine)
    assert len(seen) == 3 and len(seen[0]) == 8 and all(".experts." in name for name in seen[0])
    for grads, reference in zip(seen, expected, strict=True):
        assert_close(grads, reference)


def lora_on_linears():
    return peft.get_peft_model(llama(), peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))


@pytest.mark.parametrize("persist_below", [0, 10**6])
@pytest.mark.parametrize("make_model", [lora_on_linears, lora_on_experts])
def test_a_merge_is_right_or_loud(make_model, persist_below):
    engine = Setup(3, persist_below=persist_below).engine(make_model)
    model, params = engine.module, list(engine.parameters())

    def loss():
        with torch.no_grad():
            return lm_loss(engine, batch(0)).item()

    with_adapter = loss()
    model.merge_adapter()
    assert loss() == pytest.approx(with_adapter, rel=1e-5)
    model.unmerge_adapter()
    engine.backward(lm_loss(engine, batch(0)))
    engine.grads.discard()
    assert loss() == pytest.approx(with_adapter, rel=1e-5)
    with_adapter = loss()

    with deepspeed.zero.GatheredParameters(params):  # for a look at the merged weights, this is fine
        model.merge_adapter()
        model.unmerge_adapter()
    assert loss() == with_adapter

    with deepspeed.zero.GatheredParameters(params):
        model.merge_adapter()
    with pytest.raises(DeepSpeedExtError, match="had no modifier_rank"):
        loss()
    assert loss() == with_adapter

    with deepspeed.zero.GatheredParameters(params, modifier_rank=0):
        model.merge_adapter()
    assert loss() == pytest.approx(with_adapter, rel=1e-5)


@pytest.mark.ranks(2)
def test_merging_and_unloading_when_all_weights_are_persistent():
    def make_model():
        return peft.get_peft_model(llama(), peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False))

    engine, expected = (
        Setup(3, persist_below=10**6).engine(make_model),
        seeded(make_model).to(DEVICE).merge_and_unload(),
    )
    engine(tokens(batch(0)))
    merged = engine.module.merge_and_unload()
    with deepspeed.zero.GatheredParameters(list(merged.parameters())):
        pass  # which partitions them
    torch.testing.assert_close(merged(tokens(batch(0))).logits, expected(tokens(batch(0))).logits)


def test_get_engine():
    engine = Setup(0).engine(lora_on_linears)
    relatives = [engine, engine.module, engine.module.get_base_model(), torch.nn.Sequential(engine.module)]
    assert all(deepspeed_ext.get_engine(model) is engine for model in relatives)
    with pytest.raises(DeepSpeedExtError, match=r"Call deepspeed_ext\.patch\(\)"):
        deepspeed_ext.get_engine(llama())


@pytest.mark.parametrize(
    "setup",
    [
        pytest.param(Setup(2), marks=pytest.mark.slow),
        Setup(3),
        pytest.param(Setup(3, persist_below=10**6), marks=pytest.mark.slow),
    ],
    ids=str,
)
@pytest.mark.parametrize("make_model", [llama, lora_on_linears])
def test_language_models_match_stock(setup, make_model):
    results = []
    for stock in (True, False):
        deepspeed_ext.unpatch()
        engine = setup.engine(make_model, stock=stock)
        engine.module.gradient_checkpointing_enable({"use_reentrant": False})
        for number in range(3):
            engine.backward(lm_loss(engine.train() or engine, batch(number)))
            engine.step()
        engine.eval()
        results.append(
            weights(engine) | {"text": engine.generate(tokens(batch(0)), max_new_tokens=3, min_new_tokens=3).float()}
        )
    (assert_close if setup.stage == 3 else assert_identical)(*results)
