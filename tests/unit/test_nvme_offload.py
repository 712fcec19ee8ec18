"""Optimizer state and weights on NVMe, for which a temporary folder stands in."""

import copy
import json

import deepspeed
import optimizers
import peft
import pytest
import torch
import torch.distributed as dist
from deepspeed import utils
from deepspeed.accelerator import get_accelerator
from deepspeed.ops.adam import DeepSpeedCPUAdam
from deepspeed.utils.tensor_fragment import safe_update_full_grad_vectorized
from harness import (
    Batch,
    FewerRanks,
    assert_close,
    assert_identical,
    batch,
    master_weights,
    micro_step,
    rank,
    seeded,
    sgd,
    train,
    weights,
)
from nvme import Nvme, Wide, adam, tokens_of

import deepspeed_ext
from deepspeed_ext.compat.names import is_before
from deepspeed_ext.errors import ArgumentError, UnsupportedError
from deepspeed_ext.verify.check import check
from deepspeed_ext.verify.config import adapt
from deepspeed_ext.verify.model import Size
from deepspeed_ext.verify.rank import this_machine
from deepspeed_ext.zero3 import disk

pytestmark = [pytest.mark.slow, pytest.mark.ranks(2), pytest.mark.timeout(300, func_only=True)]
BOTH = Nvme()
PIPELINED = Nvme(pipelined=True, max_in_cpu=4000)
ONLY_STATE, ONLY_PARAMS = Nvme(params="none"), Nvme(state="none")
# Here DeepSpeed 0.19.6 fails an assertion as it prefetches, or ends with other weights than the twin.
STOCK_SWAPS_WELL = not is_before("0.20")
UP, FROZEN = "blocks.1.up.weight", "frozen.weight"


@pytest.fixture(autouse=True)
def on_disk(swapping):
    """For every test here."""


def cpu_adam(params):
    return DeepSpeedCPUAdam(list(params), lr=0.01, eps=1e-3, weight_decay=0.01)


def trained(engine):
    return {name: param for name, param in engine.module.named_parameters() if param.requires_grad}


@pytest.mark.parametrize(
    "setup",
    [
        BOTH.but(gas=2, clip=0.1, buffers=1),
        BOTH.but(precision="bf16", gas=2, sync="step", fp32_accumulation=True),
        PIPELINED.but(precision="fp16", gas=2),
        PIPELINED.but(persist_below=3600),
        ONLY_STATE.but(precision="bf16", clip=0.1),
        ONLY_PARAMS.but(precision="fp16", clip=0.1),
        Nvme(state="cpu", buffers=5),
        Nvme(params="cpu", pipelined=True),
    ],
    ids=str,
)
def test_gradients_and_weights_are_the_twins(setup, shared_path):
    engine, twin = setup.engine(shared_path), setup.twin()
    for number in range(3 * setup.gas):
        engine.backward(engine(batch(number)))
        twin.backward(number)
        twin.assert_grads(engine.grads.items())
        engine.step()
        if (number + 1) % setup.gas == 0:
            twin.step()
            assert float(engine.get_global_grad_norm()) == pytest.approx(twin.norm, rel=0.02)
    twin.assert_weights(engine)
    setup.assert_swapped(engine)


@pytest.mark.ranks(1, 3)
def test_one_rank_and_three(shared_path):
    engine = train(PIPELINED.engine(shared_path, make_optimizer=adam), 3)
    PIPELINED.twin(make_optimizer=adam).train(3).assert_weights(engine)
    PIPELINED.assert_swapped(engine)


@pytest.mark.parametrize(
    ("setup", "make_optimizer", "options"),
    [
        (BOTH.but(gas=2), cpu_adam, {}),
        (PIPELINED, adam, {"zero_init": True}),
        (ONLY_PARAMS, adam, {}),
        (ONLY_STATE, adam, {"zero": {"zero_hpz_partition_size": 2}}),
        (BOTH, sgd, {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}),
    ],
    ids=["cpu_adam", "zero_init", "only_params", "hpz", "autocast"],
)
def test_training_is_deepspeeds(setup, make_optimizer, options, shared_path):
    """DeepSpeed needs a buffer for each weight that is whole."""
    if not STOCK_SWAPS_WELL:
        twin = setup.but(precision="bf16" if "torch_autocast" in options else "fp32").twin(Wide, make_optimizer)
        ours = train(setup.engine(shared_path, Wide, make_optimizer, **options), 3)
        expected = {name: param.detach() for name, param in twin.train(3).params.items()}
        return assert_close(weights(ours), expected, twin.setup.precision, slack=5)
    stock = train(setup.but(buffers=12).engine(shared_path, Wide, make_optimizer, stock=True, **options), 3)
    ours = train(setup.engine(shared_path, Wide, make_optimizer, **options), 3)
    if "torch_autocast" in options:
        updates = (
            {name: each[name] - first for name, first in setup.twin().start.items() if "unused" not in name}
            for each in (weights(ours), weights(stock))
        )
        assert_close(*updates, "bf16")
    else:
        used = ({name: w for name, w in weights(each).items() if "unused" not in name} for each in (ours, stock))
        assert_close(*used)  # DeepSpeed decays the other
    setup.assert_swapped(ours)


@pytest.mark.parametrize("setup", [BOTH.but(precision="fp16", clip=0.5), PIPELINED, ONLY_PARAMS], ids=str)
def test_writes_hooks_and_safe_calls_reach_the_update(setup, shared_path):
    engine, twin = setup.engine(shared_path), setup.twin()
    params, scale = trained(engine), engine.optimizer.loss_scale
    hook = engine.register_step_hook(lambda engine: engine.grads.set(UP, 3 * engine.grads.full(UP)))
    for number in range(2):
        engine.backward(engine(batch(number)))
        twin.backward(number)
        twin.assert_grads({name: utils.safe_get_full_grad(param) / scale for name, param in params.items()})
        with engine.grads.gathered(writeback=True):  # more weights than there are buffers
            for param in params.values():
                param.grad.mul_(2)
        utils.safe_set_full_grad(params["last.weight"], -utils.safe_get_full_grad(params["last.weight"]))
        utils.safe_set_local_grad(params["embed.weight"], utils.safe_get_local_grad(params["embed.weight"]) / 2)
        safe_update_full_grad_vectorized(list(params.values()), lambda grad, param: grad / 4)
        engine.step()
        for name, grad in twin.grads().items():
            grad.mul_({UP: 3, "last.weight": -1, "embed.weight": 0.5}.get(name, 1) / 2)
        twin.step()
    twin.assert_weights(engine)

    local = {name: utils.safe_get_local_fp32_param(param) for name, param in params.items()}  # outlives the buffers
    whole = {name: utils.safe_get_full_fp32_param(param) for name, param in params.items()}
    for name, part in local.items():
        own = whole[name].flatten()[rank() * len(part) :][: len(part)]
        assert_identical(part[: len(own)], own)
    with pytest.raises(KeyError):
        utils.safe_get_full_optimizer_state(params[UP], "no such state")
    for name, param in ((name, param) for name, param in params.items() if "unused" not in name):
        momentum = twin.optimizer.state[twin.params[name]]["momentum_buffer"].mul_(-1)
        utils.safe_set_full_optimizer_state(param, momentum, "momentum_buffer")
        assert_identical(utils.safe_get_full_optimizer_state(param, "momentum_buffer"), momentum)
    twin.train(1, start=2)
    hook.remove()
    twin.assert_weights(train(engine, 1, start=2))
    setup.assert_swapped(engine)


def test_gradient_hooks_probes_samples_and_the_monitor(shared_path):
    setup, path = BOTH.but(gas=2), shared_path / "grads.jsonl"
    engine, twin = setup.engine(shared_path, ext={"monitor": {"path": str(path), "every": 1}}), setup.twin()
    engine.register_grad_hook(lambda name, grad: grad * 2, select=UP)
    micro_step(engine, 0)

    prober = Nvme().twin()
    prober.params[FROZEN].requires_grad_(True)
    prober.backward(7)
    with engine.probe([UP, FROZEN]) as probe:
        engine.backward(engine(batch(7)))
    assert_close(*({name: read(name) for name in (UP, FROZEN)} for read in (probe.grads.full, prober.grad)))

    tokens, params = tokens_of(batch(1)), [param for param in twin.params.values() if param.requires_grad]
    with engine.per_sample() as samples:
        engine.backward(engine(tokens).mean())
    engine.step()
    rows = (torch.autograd.grad(twin.model(row[None])[0] / 2, params, materialize_grads=True) for row in tokens)
    expected = torch.stack([torch.cat([grad.flatten() for grad in row]).norm() for row in rows])
    torch.testing.assert_close(samples.global_norm().to(expected), expected, rtol=1e-4, atol=0)

    for number in range(2):
        twin.backward(number)
    twin.grad(UP).mul_(2)
    dist.barrier()
    record = json.loads(path.read_text().splitlines()[-1])
    ratios = {
        name: (grad.norm() / twin.params[name].norm()).item() for name, grad in twin.grads().items() if grad.ndim > 1
    }
    assert {name: record["grad_to_weight"][name] for name in ratios} == pytest.approx(ratios, rel=1e-3)
    twin.step()
    twin.assert_weights(engine)
    setup.assert_swapped(engine)


@pytest.mark.parametrize("setup", [BOTH.but(precision="fp16"), PIPELINED], ids=str)
def test_an_overflow_a_discard_and_a_failed_forward_leave_no_trace(setup, shared_path):
    engine, twin = train(setup.engine(shared_path), 2), setup.twin().train(2)
    engine.backward(engine(batch(9)) * (torch.inf if rank() else 1))
    engine.step()
    assert engine.skipped_steps == 1 and {each.rank for each in engine.grads.nonfinite} == {1}
    engine.backward(engine(batch(9)))
    engine.grads.discard()
    with engine.module.blocks[1].register_forward_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        engine(batch(9))
    engine.grads.discard()
    twin.train(1, start=2).assert_weights(train(engine, 1, start=2))
    setup.assert_swapped(engine)


@pytest.mark.parametrize("setup", [BOTH.but(persist_below=3600), PIPELINED, ONLY_PARAMS], ids=str)
def test_writes_to_weights_and_freezing(setup, shared_path):
    engine, twin = train(setup.engine(shared_path), 2), setup.twin().train(2)
    with torch.inference_mode():
        engine(batch(9))  # leaves whole what backward would need
    with deepspeed.zero.GatheredParameters(list(engine.module.parameters()), modifier_rank=0):
        engine.module.load_state_dict(seeded(Wide).state_dict())
    twin.model.load_state_dict(setup.twin().model.state_dict())
    for model in (engine.module, twin.model):
        model.blocks[1].requires_grad_(False)
    train(engine, 1, start=2), twin.train(1, start=2)
    for model in (engine.module, twin.model):
        model.blocks[1].requires_grad_(True)
        if setup.persist_below > 3551:  # the embedding is whole all the time, and its partition is on disk
            model.embed.weight.detach().mul_(0.5)
    twin.train(1, start=3).assert_weights(train(engine, 1, start=3))
    setup.assert_swapped(engine)


def test_full_param_in_the_loss(shared_path):
    def with_penalty(model, data):
        return model(data) + deepspeed_ext.full_param(model.unused.weight).square().sum()

    engine, twin = BOTH.engine(shared_path), BOTH.twin()
    for number in range(3):
        engine.backward(with_penalty(engine, batch(number)))
        engine.step()
        twin.backward(number, loss_of=with_penalty)
        twin.step()
    twin.assert_weights(engine)
    BOTH.assert_swapped(engine)


def lora():
    return peft.inject_adapter_in_model(peft.LoraConfig(r=4, target_modules=["up"], init_lora_weights=False), Wide())


def test_lora_over_frozen_weights_on_disk_and_an_engine_with_no_optimizer(shared_path):
    setup = Nvme(state="cpu")
    engine = train(setup.engine(shared_path, lora), 3)
    setup.twin(lora).train(3).assert_weights(engine)
    setup.assert_swapped(engine)
    evaluator = ONLY_PARAMS.engine(shared_path, make_optimizer=None)
    for number in range(3):
        with torch.no_grad():
            torch.testing.assert_close(evaluator(batch(number)), setup.twin().model(batch(number)))
    assert evaluator._training.fetcher and evaluator.module.last.weight.ds_tensor.numel() == 1


def test_whole_parameters_need_the_state_in_memory(shared_path):
    setup = Nvme(state="cpu")
    engine = train(setup.engine(shared_path, make_optimizer=optimizers.adafactor), 2)
    twin = setup.twin(make_optimizer=optimizers.adafactor).train(2)
    twin.assert_weights(engine)
    engine.save_checkpoint(shared_path / "saved")
    resumed = setup.engine(shared_path, make_optimizer=optimizers.adafactor)
    resumed.load_checkpoint(shared_path / "saved")
    assert_identical(weights(train(resumed, 1, start=2)), weights(train(engine, 1, start=2)))
    setup.assert_swapped(resumed)

    with pytest.raises(UnsupportedError, match=r'NVMe offload of the optimizer.*"flat"'):
        ONLY_STATE.engine(shared_path, make_optimizer=optimizers.adafactor)


def test_the_state_on_disk_and_a_layer_that_is_unfrozen(shared_path):
    setup = Nvme(pipelined=True)
    engine, twin = train(setup.engine(shared_path, make_optimizer=adam), 1), setup.twin(make_optimizer=adam).train(1)
    for optimizer, model in (engine.optimizer, engine.module), (twin.optimizer, twin.model):
        optimizer.state[model.embed.weight]["exp_avg"].mul_(0.5)
        del optimizer.state[model.last.weight]
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        model.frozen.requires_grad_(True)
    twin.train(2, start=1).assert_weights(train(engine, 2, start=1))
    engine.save_checkpoint(shared_path / "saved")
    (resumed := setup.engine(shared_path, make_optimizer=adam)).load_checkpoint(shared_path / "saved")
    resumed.module.frozen.requires_grad_(True)
    twin.train(1, start=3).assert_weights(train(resumed, 1, start=3))


def changed():
    model = Wide()
    model.frozen.weight.data.neg_()
    return model


IN_MEMORY = Nvme(state="none", params="none")


@pytest.mark.parametrize(
    ("saver", "loader"),
    [
        (BOTH.but(precision="fp16"), PIPELINED.but(precision="fp16")),
        (PIPELINED, IN_MEMORY),
        (IN_MEMORY, BOTH),
        (ONLY_PARAMS, ONLY_PARAMS),
    ],
    ids=str,
)
def test_a_new_engine_resumes_to_the_bit(saver, loader, shared_path):
    first = train(saver.engine(shared_path, make_optimizer=adam), 2)
    first.optimizer.loss_scaler.cur_scale = scale = first.optimizer.loss_scale * (1 + (saver.precision == "fp16"))
    first.save_checkpoint(shared_path / "saved")
    resumed = loader.engine(shared_path, changed, adam)
    resumed.load_checkpoint(shared_path / "saved")
    assert resumed.optimizer.loss_scale == scale
    assert_identical(master_weights(train(resumed, 2, start=2)), master_weights(train(first, 2, start=2)))
    loader.assert_swapped(resumed)


def test_swap_files_that_an_earlier_checkpoint_left_under_the_tag_are_ignored(shared_path):
    first = train(BOTH.engine(shared_path), 1)
    first.save_checkpoint(shared_path / "saved", "last")
    later = train(IN_MEMORY.engine(shared_path, stock=True), 3)
    for old, new in zip(*(each.optimizer.fp32_partitioned_groups_flat for each in (first, later)), strict=True):
        new.ds_id = old.ds_id  # as in a new process
    later.save_checkpoint(shared_path / "saved", "last")
    (resumed := IN_MEMORY.engine(shared_path)).load_checkpoint(shared_path / "saved")
    assert_identical(master_weights(resumed), master_weights(later))
    (evaluator := IN_MEMORY.engine(shared_path, make_optimizer=None)).load_checkpoint(shared_path / "saved")
    assert_identical(weights(evaluator), weights(later))


@pytest.mark.parametrize("setup", [BOTH, ONLY_PARAMS], ids=str)
def test_a_checkpoint_replaces_an_earlier_one_under_its_tag(setup, shared_path):
    engine = setup.engine(shared_path, make_optimizer=adam)
    for number in range(2):
        train(engine, 1, start=number).save_checkpoint(shared_path / "saved", "last")
    # Here the ranks load one after the other.
    resumed = setup.engine(shared_path, changed, adam, zero={"pipeline_loading_checkpoint": True})
    resumed.load_checkpoint(shared_path / "saved")
    assert_identical(master_weights(train(resumed, 1, start=2)), master_weights(train(engine, 1, start=2)))
    engine.save_checkpoint(shared_path / "saved", "last")
    (evaluator := IN_MEMORY.engine(shared_path, changed, None)).load_checkpoint(shared_path / "saved")
    assert_identical(weights(evaluator), weights(engine))


@pytest.mark.parametrize(("saver", "loader"), [(BOTH, BOTH), (PIPELINED, IN_MEMORY), (IN_MEMORY, BOTH)], ids=str)
def test_resuming_on_fewer_ranks_with_other_sub_groups(saver, loader, shared_path):
    def step_alike(engine):
        engine.backward(engine(Batch((2, 0))))
        engine.step()
        return engine

    first = train(saver.engine(shared_path, make_optimizer=adam), 2)
    first.save_checkpoint(shared_path / "saved")
    saved, expected = weights(first), weights(step_alike(first))
    fewer = loader.engine(shared_path, changed, adam, mpu=FewerRanks(), zero={"sub_group_size": 2500})
    fewer.load_checkpoint(shared_path / "saved")
    assert_identical(weights(fewer), saved)
    assert_close(weights(step_alike(fewer)), expected)


def test_damage_in_the_middle_of_a_swap_file_is_refused(shared_path, monkeypatch):
    monkeypatch.setattr("deepspeed_ext.checkpoint.manifest._SAMPLED", 16)  # or the two ends would cover these files
    engine = train(BOTH.engine(shared_path), 1)
    engine.save_checkpoint(shared_path, "tag")
    if rank() == 1:
        with max((shared_path / "tag/offloaded_tensors/rank01").glob("*.swp")).open("r+b") as file:
            file.seek(40), file.write(b"harm")
    with pytest.raises(ArgumentError, match=r"on rank 1: .*swp is damaged"):
        engine.load_checkpoint(shared_path)


def test_a_missing_file_of_frozen_weights_is_refused(shared_path):
    engine = BOTH.engine(shared_path)
    engine.save_checkpoint(shared_path, "tag")
    if rank() == 1:
        (shared_path / "tag/offloaded_tensors/frozen_rank01/frozen.weight.pt").unlink()
    with pytest.raises(ArgumentError, match=r"on rank 1: .*frozen.weight.pt is missing"):
        engine.load_checkpoint(shared_path)


@pytest.mark.filterwarnings("error:deepspeed_ext")
def test_the_weights_alone_and_checkpoints_that_do_not_fit(shared_path):
    saved = shared_path / "saved"
    first = train(BOTH.engine(shared_path, zero={"stage3_gather_16bit_weights_on_model_save": True}), 1)
    first.save_16bit_model(shared_path, "model.pt")
    dist.barrier()
    exported, expected = torch.load(shared_path / "model.pt"), weights(first)
    assert_identical({name: exported[name].to(value) for name, value in expected.items()}, expected)
    first.save_checkpoint(saved, "tag")
    if rank() == 1:
        next((saved / "tag/offloaded_tensors/rank01").glob("momentum*")).unlink()
    for options in ({"load_module_only": True}, {"load_optimizer_states": False}):
        engine = BOTH.engine(shared_path, changed)
        engine.load_checkpoint(saved, **options)
        assert_identical(master_weights(engine), master_weights(first))
        assert not any(engine.optimizer.state.values())
    engine = train(BOTH.engine(shared_path, changed), 2)
    with pytest.raises(ArgumentError, match=r"momentum_buffer.* is missing"):
        engine.load_checkpoint(saved)
    assert engine.global_steps == 2
    BOTH.twin(changed).train(3).assert_weights(train(engine, 1, start=2))


@pytest.mark.skipif(not STOCK_SWAPS_WELL, reason="DeepSpeed's own engine fails")
@pytest.mark.parametrize("setup", [BOTH.but(buffers=12), PIPELINED.but(buffers=12)], ids=str)
def test_checkpoints_load_both_ways(setup, shared_path):
    stock = train(setup.engine(shared_path, make_optimizer=adam, stock=True), 2)
    stock.save_checkpoint(shared_path / "stock")
    ours = setup.engine(shared_path, make_optimizer=adam)
    with pytest.warns(UserWarning, match=f"lacks the frozen weights that lay on NVMe .*{FROZEN}"):
        ours.load_checkpoint(shared_path / "stock")
    both = (weights(train(each, 1, start=2)) for each in (ours, stock))
    assert_close(*({name: w for name, w in each.items() if "unused" not in name} for each in both))

    # DeepSpeed finds its files by numbers that each process counts anew, and leaves out what is too small to swap.
    ours.save_checkpoint(shared_path / "ours")
    folder = shared_path / f"ours/global_step3/offloaded_tensors/rank0{rank()}"
    numbers = zip(*(each.optimizer.fp32_partitioned_groups_flat for each in (ours, stock)), strict=True)
    for saved, own in numbers:
        for path in folder.glob(f"*{saved.ds_id}.tensor.swp"):
            path.rename(path.with_name(path.name.replace(saved.ds_id, own.ds_id)))
    train(stock, 1, start=50).load_checkpoint(shared_path / "ours")
    swapped = [name for name in trained(ours) if not name.startswith("gain")]
    assert_identical(*({name: each[name] for name in swapped} for each in (weights(stock), weights(ours))))


def test_verify_swaps_in_a_folder_of_its_own(shared_path, monkeypatch):
    theirs = shared_path / f"zero_stage_3/float32params/rank{rank()}/0_param.tensor.swp"
    theirs.parent.mkdir(parents=True)
    theirs.write_text("a running job's")
    read, read_into = [], disk.read_into
    monkeypatch.setattr(disk, "read_into", lambda param, target: read.append(param) or read_into(param, target))
    nvme, size = {"device": "nvme", "nvme_path": str(shared_path)}, Size(width=128, layers=1, length=8, vocabulary=61)
    zero = {"stage": 3, "offload_optimizer": nvme, "offload_param": nvme | {"buffer_size": 1e5}}
    config, _ = adapt({"zero_optimization": zero, "zero_force_ds_cpu_optimizer": False}, this_machine(size))
    result = check(config, size, torch.device(get_accelerator().current_device_name()))
    assert result.agrees and not result.notes and result.findings[0].subject.startswith("gradients") and read
    dist.barrier()
    assert theirs.read_text() == "a running job's" and [path.name for path in shared_path.iterdir()] == ["zero_stage_3"]
