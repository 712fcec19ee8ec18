"""A save or a load has one outcome on all ranks, and one that fails changes nothing. Kills are in tests/standalone."""

import contextlib
import re
import resource
import shutil
import signal

import pytest
import torch
import torch.distributed as dist
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from harness import DEVICE, Net, Setup, assert_identical, master_weights, other_start, rank, train, weights
from torch import nn

from deepspeed_ext import DeepSpeedExtError
from deepspeed_ext.checkpoint import folder
from deepspeed_ext.errors import ArgumentError, RankMismatchError

pytestmark = pytest.mark.ranks(2)


@contextlib.contextmanager
def on_first_rank():
    dist.barrier()
    yield rank() == 0
    dist.barrier()


def contents(path):
    return {str(file.relative_to(path)): file.read_bytes() for file in sorted(path.rglob("*")) if file.is_file()}


@pytest.mark.parametrize(("stage", "stock"), [(0, False), (2, False), (3, False), (2, True), (3, True)])
def test_each_file_missing_cut_short_or_from_another_save(stage, stock, shared_path):
    saver, setup = Setup(stage).engine(stock=stock), Setup(stage)
    for tag in ("older", "newer"):
        train(saver, 1, start=saver.global_steps).save_checkpoint(shared_path, tag)
    engine = train(setup.engine(other_start), 1)
    paths = sorted((shared_path / "newer").glob("*.pt"))
    assert len(paths) == {0: 1, 2: 3, 3: 4}[stage]
    for path in paths:
        whole = path.read_bytes()
        faults = [(None, "is missing"), (whole[:-300], "is cut short"), (b"", "is cut short")]
        if not stock and stage:
            faults.append(((shared_path / "older" / path.name).read_bytes(), "(is from another save|is cut short)"))
        for damaged, cause in [*faults, (whole, None)]:
            with on_first_rank() as acts:
                if acts:
                    path.unlink() if damaged is None else path.write_bytes(damaged)
            if cause:
                with pytest.raises(ArgumentError, match=f"{path.name} {cause}.*Nothing was loaded"):
                    engine.load_checkpoint(shared_path)
    setup.twin(other_start).train(2).assert_weights(train(engine, 1, start=1))
    engine.load_checkpoint(shared_path)
    assert_identical(weights(engine), weights(saver))


@pytest.mark.parametrize("stage", [0, 2, 3])
@pytest.mark.parametrize("change", ["name", "shape", "weight", "scheduler"])
def test_a_checkpoint_that_does_not_fit_changes_nothing(stage, change, shared_path):
    def changed():
        model = other_start()
        if change == "name":
            model.register_buffer("count", torch.zeros(1))
        elif change == "shape":
            model.unused = nn.Linear(3, 4)
        elif change == "weight":
            model.extra = nn.Parameter(torch.ones(3), requires_grad=False)
        return model

    train(Setup(stage).engine(), 3).save_checkpoint(shared_path)
    scheduler = {"scheduler": {"type": "WarmupLR", "params": {}}} if change == "scheduler" else {}
    engine, untouched = (train(Setup(stage).engine(changed, **scheduler), 1) for _ in range(2))
    causes = {"name": "count", "shape": r"unused.weight.*\[5, 3\].*\[4, 3\]", "weight": "(lacks|Missing key).*extra"}
    with pytest.raises(ArgumentError, match=causes.get(change, change)):
        engine.load_checkpoint(shared_path)
    assert engine.global_steps == 1
    assert_identical(*(master_weights(train(each, 1, start=1)) for each in (engine, untouched)))


def test_a_run_that_had_lost_a_weight_to_a_tie_is_named(shared_path, recwarn):
    def untied():
        model = other_start()
        model.head.weight = nn.Parameter(torch.ones(11, 7))
        return model

    saver, engine = train(Setup(3).engine(), 1), Setup(3).engine(untied)
    saver.save_checkpoint(shared_path)
    cause = "head.weight was tied to embed.weight.*had lost the weight"
    with pytest.raises(ArgumentError, match=cause):
        engine.load_checkpoint(shared_path)
    engine.load_checkpoint(shared_path, load_module_strict=False, load_optimizer_states=False)
    assert_identical(weights(engine), weights(saver) | {"head.weight": torch.ones(11, 7, device=DEVICE)})
    assert rank() or any(re.search(cause, str(warning.message)) for warning in recwarn)


def test_a_model_whose_hook_renames_old_keys_still_loads(shared_path):
    def with_buffer(name):
        model = Net()
        model.register_buffer(name, torch.tensor(float(name == "old")))
        return model

    Setup(2).engine(lambda: with_buffer("old")).save_checkpoint(shared_path)
    engine = Setup(2).engine(lambda: with_buffer("new"))
    engine.module.register_load_state_dict_pre_hook(lambda model, state, *_: state.update(new=state.pop("old")))
    engine.load_checkpoint(shared_path)
    assert engine.module.new == 1


@pytest.mark.parametrize("stage", [2, 3])
def test_a_write_that_fails_on_one_rank_keeps_the_old_checkpoint(stage, shared_path):
    engine = train(Setup(stage).engine(), 1)
    engine.save_checkpoint(shared_path, "last")
    before, limits = contents(shared_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    train(engine, 1, start=1)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]) if rank() == 1 else limits)
    try:
        with pytest.raises(DeepSpeedExtError, match=r"on rank 1: cannot write .*zero_pp_rank_1.*as they were"):
            engine.save_checkpoint(shared_path, "last")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(shared_path) == before
    Setup(stage).twin().train(3).assert_weights(train(engine, 1, start=2))


@pytest.mark.parametrize("call", ["save_checkpoint", "load_checkpoint"])
@pytest.mark.parametrize("stage", [0, 3])
def test_a_call_on_one_rank_is_named_and_training_goes_on(stage, call, shared_path):
    engine = train(Setup(stage).engine(), 3)
    if rank() == 0:
        with pytest.raises(RankMismatchError, match=rf"{call}\(\) must be called on every rank, but rank 1 went on"):
            getattr(engine, call)(shared_path)
    Setup(stage).twin().train(4).assert_weights(train(engine, 1, start=3))
    assert engine.save_checkpoint(shared_path)


@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_second_save_replaces_the_first_and_keeps_the_programs_files(can_exchange, shared_path, monkeypatch):
    if not can_exchange:  # as on NFS
        monkeypatch.setattr(folder, "_exchange", lambda *paths: False)
    train(Setup(2).engine(), 1).save_checkpoint(shared_path, "runs/last")
    (shared_path / "runs/last" / f"sampler{rank()}.json").write_text("mine")
    engine = train(Setup(3).engine(), 2)
    engine.save_checkpoint(shared_path, "runs/last")
    names = {path.name for path in shared_path.rglob("*")}
    assert {"sampler0.json", "sampler1.json", "zero_to_fp32.py"} <= names and "mp_rank_00_model_states.pt" not in names
    assert not [name for name in names if name.startswith(".")]
    converted = get_fp32_state_dict_from_zero_checkpoint(shared_path)
    assert_identical(
        {name: converted[name] for name in weights(engine)}, {n: w.cpu() for n, w in weights(engine).items()}
    )


@pytest.mark.parametrize("stage", [2, 3])
def test_deepspeed_loads_ours_and_may_save_over_it(stage, shared_path):
    ours, stock = train(Setup(stage).engine(), 1), Setup(stage).engine(other_start, stock=True)
    ours.save_checkpoint(shared_path, "last")
    stock.load_checkpoint(shared_path)
    assert_identical(weights(stock), weights(ours))
    train(stock, 1).save_checkpoint(shared_path, "last")
    ours.load_checkpoint(shared_path)
    assert_identical(weights(ours), weights(stock))


@pytest.mark.parametrize("stage", [2, 3])
def test_disks_that_are_local_to_each_node(stage, shared_path, monkeypatch):
    def start(make_model):
        engine = Setup(stage).engine(make_model, checkpoint={"use_node_local_storage": True})
        engine.local_rank, engine.save_non_zero_checkpoint = 0, True  # as the first rank of its node
        return engine

    disk, engine = shared_path / f"node{rank()}", start(Net)
    for tag in ("first", "last", "last"):
        train(engine, 1, start=engine.global_steps).save_checkpoint(disk, tag)
        if engine.global_steps == 2:
            shutil.copytree(disk / "last", disk / "kept")
    assert not list(disk.rglob(f"*rank_{1 - rank()}_mp*"))
    (resumed := start(other_start)).load_checkpoint(disk)
    assert_identical(*(master_weights(train(each, 1, start=3)) for each in (resumed, engine)))
    with pytest.raises(ArgumentError, match="disks hold different saves"):
        resumed.load_checkpoint(disk, ["last", "kept"][rank()])
