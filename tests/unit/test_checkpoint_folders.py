"""Where a save goes: odd tags, the program's own files, other file systems, and other jobs in the same folder."""

import errno
import os
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from harness import Setup, assert_identical, from_all_ranks, master_weights, other_start, rank, train, weights

from deepspeed_ext import DeepSpeedExtError
from deepspeed_ext.checkpoint import file_system
from deepspeed_ext.errors import ArgumentError

pytestmark = pytest.mark.ranks(2)
PROGRAMS_FILES = ["ema_model_states.pt", "my_optim_states.pt", "offloaded_tensors/notes.txt", "tokenizer/vocab.json"]


def refuse(monkeypatch, owner, name, number, when=lambda *args, **kwargs: True):
    call = getattr(owner, name)

    def refusing(*args, **kwargs):
        if when(*args, **kwargs):
            raise OSError(number, os.strerror(number), str(args[0]))
        return call(*args, **kwargs)

    monkeypatch.setattr(owner, name, refusing)


@pytest.fixture(params=["local", "NFS", "overlay", "gcsfuse", "mountpoint-s3", "s3fs"])
def disk(request, shared_path, monkeypatch):
    """A folder in which calls fail as they do on that file system. tests/standalone has real mounts."""
    kind = request.param
    if kind != "local":
        monkeypatch.setattr(file_system, "exchange", lambda *paths: False)
    if kind == "overlay":  # a trial with a new folder succeeds
        refuse(monkeypatch, Path, "rename", errno.EXDEV, lambda path, to: path.name == "last")
    if kind in ("gcsfuse", "mountpoint-s3"):
        refuse(monkeypatch, os, "link", errno.EPERM)
        for name in ("rename", "replace"):
            refuse(monkeypatch, Path, name, errno.ENOSYS, lambda path, to: kind != "gcsfuse" or path.is_dir())
    if kind == "mountpoint-s3":
        refuse(monkeypatch, os, "chmod", errno.EPERM)
    if kind in ("mountpoint-s3", "s3fs"):  # every node can make the same folder
        monkeypatch.setattr(Path, "mkdir", lambda path, **options: os.makedirs(path, exist_ok=True))
    return shared_path


def assert_resumes(engine, folder, tag=None, stage=3):
    (resumed := Setup(stage).engine(other_start)).load_checkpoint(folder, tag)
    assert resumed.global_steps == engine.global_steps
    assert_identical(master_weights(resumed), master_weights(engine))


def hidden(folder):
    return from_all_ranks([path.name for path in folder.rglob(".*")]) != [[], []]


def test_a_second_save_replaces_the_first_and_keeps_the_programs_files(disk):
    train(Setup(2).engine(), 1).save_checkpoint(disk, "runs/last")
    for name in PROGRAMS_FILES[rank() :: 2]:
        (disk / "runs/last" / name).parent.mkdir(exist_ok=True)
        (disk / "runs/last" / name).write_text(name)
    engine = train(Setup(3).engine(), 2)
    engine.save_checkpoint(disk, "runs/last")
    assert [(disk / "runs/last" / name).read_text() for name in PROGRAMS_FILES] == PROGRAMS_FILES
    assert not (disk / "runs/last/mp_rank_00_model_states.pt").exists() and (disk / "zero_to_fp32.py").exists()
    assert (disk / "latest").read_text() == "runs/last" and not hidden(disk)
    assert_resumes(engine, disk)
    for name in PROGRAMS_FILES[rank() :: 2]:  # DeepSpeed's tool takes some for its own
        (disk / "runs/last" / name).unlink()
    dist.barrier()
    converted, expected = get_fp32_state_dict_from_zero_checkpoint(disk), weights(engine)
    assert_identical({name: converted[name].to(weight.device) for name, weight in expected.items()}, expected)


@pytest.mark.parametrize("disk", ["mountpoint-s3"], indirect=True)
def test_a_failure_in_a_bucket_leaves_a_whole_checkpoint(disk, monkeypatch):
    engine = train(Setup(3).engine(), 1)
    engine.save_checkpoint(disk, "last")
    for tag in ("last", "next"):
        with monkeypatch.context() as briefly, pytest.raises(DeepSpeedExtError, match="as they were"):
            refuse(briefly, torch, "save", errno.EIO, lambda value, path, **how: "rank_1_mp_rank_00_optim" in path)
            engine.save_checkpoint(disk, tag)
        assert (disk / "latest").read_text() == "last" and not list(disk.glob("next/*")) and not hidden(disk)
    with monkeypatch.context() as briefly, pytest.raises(DeepSpeedExtError, match="The new checkpoint is whole"):
        refuse(briefly, shutil, "copyfile", errno.EIO, lambda source, to: "last/zero_pp_rank_1" in str(to))
        train(engine, 1).save_checkpoint(disk, "last")
    assert_resumes(engine, disk, "last")
    (stock := Setup(3).engine(other_start, stock=True)).load_checkpoint(disk)
    assert_identical(weights(stock), weights(engine))
    train(engine, 1).save_checkpoint(disk, "last", save_latest=False)
    assert (disk / "latest").read_text() == "last" and not hidden(disk)
    assert_resumes(engine, disk)


@pytest.mark.parametrize("tag", ["x" * 255, "é" * 115, "a[1] *", ".", "", "work"], ids=lambda tag: ascii(tag[:6]))
def test_odd_tags_and_the_working_directory(tag, shared_path, monkeypatch):
    (shared_path / "work").mkdir(exist_ok=True)
    monkeypatch.chdir(shared_path / "work")
    Path(f"notes{rank()}").write_text("mine")
    engine = Setup(3).engine()
    for _ in range(2):
        train(engine, 1).save_checkpoint(shared_path, tag)
        assert Path(f"notes{rank()}").read_text() == "mine" and Path.cwd() == shared_path / "work"
    assert not hidden(shared_path)
    assert_resumes(engine, shared_path)


def test_the_folder_and_the_tag_may_be_symlinks(shared_path):
    for name in ("saves", "elsewhere"):
        (shared_path / name).mkdir(exist_ok=True)
    if rank() == 0:
        (shared_path / "link").symlink_to("saves"), (shared_path / "saves/last").symlink_to("../elsewhere")
    engine = Setup(3).engine()
    assert engine.load_checkpoint(shared_path / "link") == (None, None)
    assert os.listdir(shared_path / "saves") == ["last"]
    for _ in range(2):
        train(engine, 1).save_checkpoint(shared_path / "link", "last")
    assert (shared_path / "saves/last").is_symlink() and not hidden(shared_path)
    assert_resumes(engine, shared_path / "link")


def test_tags_that_cannot_be_are_refused(shared_path):
    engine = train(Setup(3).engine(), 1)
    engine.save_checkpoint(shared_path, "first")
    causes = {
        "latest": "names the newest",
        "latest/a": "names the newest",
        "zero_to_fp32.py": "is a file",
        "a ": "space",
    }
    for tag, cause in causes.items():
        with pytest.raises(ArgumentError, match=f"{cause}.*as they were"):
            engine.save_checkpoint(shared_path, tag)
    with pytest.raises(ArgumentError, match="is a file"):
        engine.save_checkpoint(shared_path, "latest", save_latest=False)
    with pytest.raises(DeepSpeedExtError, match="name too long"):
        engine.save_checkpoint(shared_path, "x" * 300)
    assert not hidden(shared_path)
    assert_resumes(engine, shared_path)


class Interruption:
    """In `client_state`, it lets another engine play a second job while this one's file is written or read."""

    on_save, on_load = [], []

    def __reduce__(self):
        _run_next("on_save")
        return _run_next, ("on_load",)


def _run_next(moment):
    if waiting := getattr(Interruption, moment):
        waiting.pop()()


def test_two_jobs_save_under_one_tag_and_the_later_one_wins(shared_path):
    slow, quick = train(Setup(3).engine(), 1), train(Setup(3).engine(other_start), 2)
    Interruption.on_save.append(
        lambda: (quick.save_checkpoint(shared_path, "last"), assert_resumes(quick, shared_path))
    )
    slow.save_checkpoint(shared_path, "last", {"pause": Interruption()})
    assert not Interruption.on_save and not hidden(shared_path)
    assert_resumes(slow, shared_path)


@pytest.mark.parametrize(("stage", "stock"), [(2, False), (2, True), (3, False)])
def test_a_checkpoint_that_is_replaced_during_a_load_gives_no_mix(stage, stock, shared_path):
    first, second = train(Setup(stage).engine(stock=stock), 1), train(Setup(stage).engine(other_start), 2)
    engine = Setup(stage).engine()

    def replace(*args):
        second.save_checkpoint(shared_path, "last")

    first.save_checkpoint(shared_path, "last", {"pause": Interruption()})
    Interruption.on_load.append(replace)  # while the files are opened
    engine.load_checkpoint(shared_path)
    assert_identical((engine.global_steps, master_weights(engine)), (2, master_weights(second)))
    first.save_checkpoint(shared_path, "last")
    engine.module.register_load_state_dict_post_hook(replace)  # between the model's file and the optimizer's
    engine.load_checkpoint(shared_path)
    assert_identical((engine.global_steps, master_weights(engine)), (1, master_weights(first)))
    assert_resumes(second, shared_path, stage=stage)
