"""A save or a load has one outcome on all ranks, and one that fails changes nothing. Kills are in tests/standalone."""

import contextlib
import re
import resource
import shutil
import signal
import zipfile

import pytest
import torch
import torch.distributed as dist
from harness import (
    DEVICE,
    Net,
    Setup,
    assert_identical,
    from_all_ranks,
    master_weights,
    other_start,
    rank,
    train,
    weights,
)
from torch import nn

from deepspeed_ext import DeepSpeedExtError
from deepspeed_ext.checkpoint import checksums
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


def large():
    """Its files are longer than the two ends that the manifest compares."""
    model = Net()
    model.unused = nn.Linear(300, 300)
    model.register_buffer("table", torch.randn(300, 300))
    return model


def assert_refuses_damage(engine, path, **options):
    whole = path.read_bytes()
    middle = next(at for at in range(len(whole) // 2, len(whole)) if any(whole[at : at + 8]))
    faults = [(middle, bytes([whole[middle] ^ 1])), (middle, bytes(4096)), (200, b"?"), (0, None)]
    for at, wrong in faults:
        with on_first_rank() as acts:
            if acts:
                path.write_bytes(whole[:at] + wrong + whole[at + len(wrong) :] if wrong else whole)
        if wrong:
            with pytest.raises(ArgumentError, match=f"{path.name} is .*damaged.*Nothing was loaded"):
                engine.load_checkpoint(path.parents[1], **options)


@pytest.mark.parametrize(
    ("saved", "loaded", "stock"), [(0, 0, False), (0, 0, True), (2, 2, True), (3, 3, False), (3, 2, True)]
)
def test_damage_anywhere_is_found_before_anything_is_loaded(saved, loaded, stock, shared_path):
    train(Setup(saved).engine(large, stock=stock), 2).save_checkpoint(shared_path, "last")
    engine = Setup(loaded).engine(large)
    before = master_weights(engine)
    for path in sorted((shared_path / "last").glob("*.pt")):
        assert_refuses_damage(engine, path)
    assert_identical(master_weights(engine), before)
    assert engine.global_steps == 0 and engine.load_checkpoint(shared_path)[0] and engine.global_steps == 2


@pytest.mark.parametrize("how", ["without CRCs", "without zip"])
def test_damage_is_found_in_files_that_have_no_checksums_inside(how, shared_path):
    engine = train(Setup(2).engine(large, checkpoint={"checkpoint_serialization": how != "without zip"}), 1)
    torch.serialization.set_crc32_options(how != "without CRCs")
    try:
        engine.save_checkpoint(shared_path, "last")
    finally:
        torch.serialization.set_crc32_options(True)
    path = shared_path / "last" / "zero_pp_rank_1_mp_rank_00_optim_states.pt"
    assert not zipfile.is_zipfile(path) or not any(record.CRC for record in zipfile.ZipFile(path).infolist())
    assert_refuses_damage(engine, path)
    assert engine.load_checkpoint(shared_path)[0]


@pytest.mark.parametrize(("module_only", "files"), [(False, 3), (True, 1)])
def test_each_file_that_is_used_is_checked_by_one_rank(module_only, files, shared_path, monkeypatch):
    def note(path, with_tensors, check=checksums.check_records):
        checked.extend([path.name] * with_tensors)
        check(path, with_tensors)

    checked, engine = [], train(Setup(2).engine(), 1)
    engine.save_checkpoint(shared_path)
    monkeypatch.setattr(checksums, "check_records", note)
    engine.load_checkpoint(shared_path, load_module_only=module_only)
    by_all = [name for own in from_all_ranks(checked) for name in own]
    assert len(by_all) == len(set(by_all)) == files and len(checked) <= 2


def test_a_mix_of_deepspeeds_optimizer_files(shared_path):
    saver, name = (
        Setup(2).engine(make_optimizer=torch.optim.AdamW, stock=True),
        "zero_pp_rank_1_mp_rank_00_optim_states.pt",
    )
    for tag in ("older", "newer"):
        train(saver, 1).save_checkpoint(shared_path, tag)
    with on_first_rank() as acts:
        if acts:
            shutil.copy(shared_path / "older" / name, shared_path / "newer")
    with pytest.raises(ArgumentError, match=r"mix of the saves at steps \[1, 2\]"):
        Setup(2).engine(make_optimizer=torch.optim.AdamW).load_checkpoint(shared_path)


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
