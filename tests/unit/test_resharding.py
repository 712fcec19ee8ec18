"""A checkpoint resumes on any number of ranks, and on another stage, as one process would go on."""

import pytest
import torch
import torch.distributed as dist
from deepspeed.ops.adam import DeepSpeedCPUAdam
from deepspeed.utils import groups, safe_get_full_optimizer_state
from harness import (
    Batch,
    FewerRanks,
    Net,
    Setup,
    assert_identical,
    master_weights,
    other_start,
    rank,
    skip_unless_deepspeed_has,
    train,
    weights,
    world_size,
)

from deepspeed_ext.checkpoint import reshard
from deepspeed_ext.errors import ArgumentError, UnsupportedError

SCHEDULER = {"type": "WarmupLR", "params": {"warmup_min_lr": 0.01, "warmup_max_lr": 0.03, "warmup_num_steps": 9}}


def two_groups(params):
    params = list(params)
    return [{"params": [p for p in params if p.dim() > 1]}, {"params": [p for p in params if p.dim() < 2], "lr": 0.02}]


def adamw(params):
    return torch.optim.AdamW(two_groups(params), lr=0.01, eps=1e-2)


def start(setup, make_model=Net, make=adamw, mpu=None, **options):
    groups.mpu = mpu
    return setup.engine(make_model, make, mpu=mpu, **options)


def train_alike(engine, updates):
    """All ranks train on one batch, so their number does not matter."""
    for _ in range(updates):
        engine.backward(engine(Batch((engine.global_steps, 0))))
        engine.step()
    return engine


def twin_after(setup, updates, make=adamw):
    twin = setup.twin(Net, make)
    for number in range(updates):
        twin.backward(number, ranks=[0])
        twin.step()
    return twin


def own_folder(shared_path):
    return shared_path / ("alone" if rank() == world_size() - 1 else "together")


@pytest.mark.pairwise
@pytest.mark.ranks(2, 3, 4)
@pytest.mark.parametrize("stock", [False, True])
@pytest.mark.parametrize(
    ("setup", "zero"),
    [
        (Setup(0), {}),
        (Setup(1, "bf16", fp32_accumulation=True), {}),
        (Setup(2, "fp16", offload=True), {"round_robin_gradients": True}),
        (Setup(3), {"sub_group_size": 60}),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                (Setup(1), {"elastic_checkpoint": True}),
                (Setup(2, "bf16"), {"parameter_alignment": True}),
                (Setup(3, "fp16", offload=True), {}),
            ]
        ),
    ],
    ids=str,
)
def test_on_fewer_ranks_and_then_on_more(setup, zero, stock, shared_path):
    skip_unless_deepspeed_has(zero)
    first = start(setup, stock=stock, zero=zero)
    train_alike(first, 2).save_checkpoint(shared_path / "all", client_state={"epoch": 7})
    fewer = start(setup, other_start, mpu=FewerRanks(), zero=zero)
    assert fewer.load_checkpoint(shared_path / "all")[1]["epoch"] == 7 and fewer.dp_world_size < world_size()
    assert_identical(weights(fewer), weights(first))
    train_alike(fewer, 2).save_checkpoint(own_folder(shared_path))
    more = start(setup, other_start, zero=zero | {"sub_group_size": 150})
    more.load_checkpoint(shared_path / "together")
    twin = twin_after(setup, 6)
    for name, decayed in master_weights(first).items() if stock else ():  # DeepSpeed steps what nobody has used
        twin.params[name].data.copy_(decayed if "unused" in name else twin.params[name])
    twin.assert_weights(train_alike(more, 2))


@pytest.mark.pairwise
@pytest.mark.parametrize(
    "saver", [Setup(1, "bf16", fp32_accumulation=True), Setup(2, "bf16"), Setup(3, "bf16")], ids=str
)
@pytest.mark.parametrize("stage", [2, 3])
def test_on_another_stage_the_state_is_the_same_to_the_bit(saver, stage, shared_path):
    first = train(saver.engine(Net, adamw, scheduler=SCHEDULER), 2)
    first.save_checkpoint(shared_path)
    resumed = Setup(stage, "bf16").engine(other_start, adamw, scheduler=SCHEDULER, zero={"sub_group_size": 70})
    resumed.load_checkpoint(shared_path)
    assert_identical(master_weights(resumed), master_weights(first))
    assert (resumed.get_lr(), resumed.global_steps) == (first.get_lr(), 2)
    for key in ("exp_avg", "exp_avg_sq"):
        states = (safe_get_full_optimizer_state(each.module.blocks[1].up.weight, key) for each in (resumed, first))
        assert_identical(*states)


@pytest.mark.pairwise
@pytest.mark.parametrize("saver", [0, 2, 3])
@pytest.mark.parametrize("loader", [0, 2, 3])
@pytest.mark.parametrize("how", ["load_module_only", "no state", "no optimizer"])
def test_the_weights_alone_load_anywhere(saver, loader, how, shared_path):
    first = train_alike(start(Setup(saver, "bf16")), 2)
    first.save_checkpoint(shared_path)
    expected = weights(first)
    make = None if how == "no optimizer" else adamw
    engine = start(Setup(loader if make or loader == 3 else 0, "bf16"), other_start, make, FewerRanks())
    engine.load_checkpoint(shared_path, load_module_only=how == "load_module_only", load_optimizer_states=not make)
    assert_identical(weights(engine), expected)
    if make:
        assert_identical({name: w.bfloat16().float() for name, w in master_weights(engine).items()}, expected)


def test_a_rank_copies_only_its_own_share(shared_path, monkeypatch):
    train(Setup(2).engine(Net, adamw), 1).save_checkpoint(shared_path)
    engine, copied = Setup(3).engine(Net, adamw), []
    monkeypatch.setattr(reshard, "Piece", lambda *args, make=reshard.Piece: copied.append(make(*args)) or copied[-1])
    engine.load_checkpoint(shared_path)
    share = sum(param.ds_tensor.ds_numel for param in engine.module.parameters())
    assert 3 * share < sum(len(piece.values) for piece in copied) <= 4 * share  # weights, masters and two moments


class Quantized(torch.optim.SGD):
    def step(self):
        super().step()
        for param in self.param_groups[0]["params"]:
            self.state[param]["codes"] = torch.zeros_like(param, dtype=torch.uint8)


@pytest.mark.ranks(2)
def test_what_cannot_be_cut_anew_is_refused_by_name(shared_path):
    flat = {"ext": {"optimizer_layout": "flat"}}
    train_alike(start(Setup(2), make=Quantized, **flat), 1).save_checkpoint(shared_path)
    start(Setup(2), make=Quantized, **flat).load_checkpoint(shared_path)
    for setup, make, error, cause in [
        (Setup(2), Quantized, UnsupportedError, "'codes' is quantized"),
        (Setup(0), Quantized, ArgumentError, "between stage 0 and the other stages"),
    ]:
        engine = start(setup, other_start, make, FewerRanks(), **flat)
        before = weights(engine)
        with pytest.raises(error, match=f"{cause}.*load_optimizer_states=False"):
            engine.load_checkpoint(shared_path)
        assert_identical(weights(engine), before)


@pytest.mark.ranks(2)
def test_another_model_parallelism_is_refused_by_name(shared_path):
    start(Setup(2)).save_checkpoint(shared_path)
    mpu = FewerRanks()
    mpu.get_model_parallel_group, mpu.get_model_parallel_rank = lambda: dist.group.WORLD, rank
    mpu.get_model_parallel_world_size = world_size
    with pytest.raises(UnsupportedError, match="model parallelism has 1 parts, and this engine's 2"):
        start(Setup(2), mpu=mpu).load_checkpoint(shared_path)


@pytest.mark.slow
@pytest.mark.parametrize("stage", [2, 3])
def test_deepspeeds_cpu_adam(stage, shared_path):
    def make(params):
        return DeepSpeedCPUAdam(two_groups(params), lr=0.01, eps=1e-2, weight_decay=0.01)

    setup = Setup(stage, offload=True)
    train_alike(start(setup, make=make), 2).save_checkpoint(shared_path)
    (fewer := start(setup, other_start, make, FewerRanks())).load_checkpoint(shared_path)
    twin_after(setup, 4).assert_weights(train_alike(fewer, 2))
