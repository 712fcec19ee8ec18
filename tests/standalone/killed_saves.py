"""killed_saves.py kill|full|nodes|async FOLDER ...: saves that are cut short. The ranks are forks, for speed."""

import datetime
import importlib
import itertools
import multiprocessing
import os
import shutil
import signal
import sys
import time
from pathlib import Path

import deepspeed
import pytest
import torch
from launching import free_port

import deepspeed_ext
from deepspeed_ext.checkpoint import file_system
from deepspeed_ext.entry import initialize

CHANGES_THE_DISK = ("os.rename", "os.remove", "os.link", "shutil.copyfile", "shutil.rmtree")


def start(**checkpoint):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(60, 60), torch.nn.Linear(60, 1))
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "zero_optimization": {"stage": 3},
        "checkpoint": checkpoint,
        "deepspeed_ext": {"kernels": "torch"},
    }
    return initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)[0]


def train(engine, updates):
    for _ in range(updates):
        engine.backward(engine(torch.full((1, 60), engine.global_steps + 1.0)).square().mean())
        engine.step()
    return engine


def assert_resumes(disk, steps):
    """To the weights of an unbroken run, which shows that the optimizer's state is of the same save."""
    resumed = start()
    resumed.load_checkpoint(disk)
    step = resumed.global_steps
    assert step in steps
    for pair in zip(train(resumed, 1).parameters(), train(start(), step + 1).parameters(), strict=True):
        assert torch.equal(*map(deepspeed_ext.full_param, pair))
    return step


def on_ranks(work):
    """Returns their exit statuses."""

    def run(rank):
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        place |= {"CROSS_RANK": 0, "CROSS_SIZE": 1, "LOCAL_SIZE": 2}
        os.environ.update({name: str(value) for name, value in place.items()})
        multiprocessing.set_start_method(None, force=True)
        deepspeed.init_distributed(timeout=datetime.timedelta(seconds=120))
        work(rank)

    port = free_port()
    ranks = [multiprocessing.get_context("fork").Process(target=run, args=[rank]) for rank in range(2)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    return [process.exitcode for process in ranks]


def changes_the_disk(event, path=None, *others):
    return event in CHANGES_THE_DISK and (os.path.isfile if event == "os.link" else os.path.lexists)(path)


def die_at(moment):
    """The moments are those before each change to a folder, and in the middle of each large file."""
    moments = itertools.count()

    def arrive(before_dying=lambda: None):
        if next(moments) == moment:
            before_dying()
            os.kill(os.getpid(), signal.SIGKILL)

    def save(value, path, save=torch.save, **options):
        save(value, path, **options)
        arrive(lambda: os.truncate(path, 1000))

    torch.save = save
    sys.addaudithook(lambda event, args: changes_the_disk(event, *args) and arrive())


def kill(root, victim, disks):
    """Each round first checks what the last has left, and saves over it."""
    if disks == "nfs":
        file_system.exchange = lambda *paths: False

    def disk_of(rank):
        return root / (f"node{rank}" if disks == "local" else "shared")

    def round_(rank):
        if moment:
            if disks == "bucket":  # for DeepSpeed's own tools too
                assert len(list((disk_of(rank) / (disk_of(rank) / "latest").read_text()).glob("*.pt"))) == 4
            print(f"resumed at step {assert_resumes(disk_of(rank), (1, 2))}", flush=True)
        engine = train(start(), 1)
        engine.save_checkpoint(disk_of(rank), "last")
        assert not list(disk_of(rank).glob(".*"))
        (root / f"checked{rank}").touch()
        torch.distributed.barrier()
        if rank == int(victim):
            die_at(moment)
        else:  # so that the victim leads
            sys.addaudithook(lambda event, args: event == "os.mkdir" and time.sleep(0.03))
        try:
            train(engine, 1).save_checkpoint(disk_of(rank), "last")
        except deepspeed_ext.DeepSpeedExtError as error:
            assert "lost contact" in str(error)
        os._exit(0)

    for moment in itertools.count():
        statuses = on_ranks(round_)
        for rank in range(2):
            (root / f"checked{rank}").unlink()
        if statuses == [0, 0]:
            return print(f"killed {moment} times")
        assert statuses[int(victim)] == -signal.SIGKILL


def full(root):
    def work(rank):
        engine = train(start(), 1)
        engine.save_checkpoint(root, "last")
        if rank == 0:
            (root / "ballast").write_bytes(bytes(shutil.disk_usage(root).free - 20_000))
        with pytest.raises(deepspeed_ext.DeepSpeedExtError, match=r"cannot write .*\.pt: the disk is full"):
            train(engine, 1).save_checkpoint(root, "last")
        assert_resumes(root, [1])
        if rank == 0:
            (root / "ballast").unlink()
        engine.save_checkpoint(root, "last")
        assert_resumes(root, [2])

    assert on_ranks(work) == [0, 0]


def two_nodes(root):
    """Each rank has its own mount of one folder, which remembers names and their absence, as NFS does."""

    def work(rank):
        disk, engine = root / f"node{rank}", start()
        assert engine.load_checkpoint(disk) == (None, None)
        for step in (1, 2):
            train(engine, 1).save_checkpoint(disk, "last")
            assert (disk / "latest").exists()
            (disk / "last" / f"sampler{rank}.json").write_text("mine")
            assert_resumes(disk, [step])

    assert on_ranks(work) == [0, 0]


def asynchronous(root):
    def work(rank):
        engine = train(start(writer={"type": "python", "decoupled": True}), 1)
        engine.save_checkpoint(root)
        assert not (root / "latest").exists()
        train(engine, 1).save_checkpoint(root)
        assert_resumes(root, [1])
        engine.destroy()
        assert_resumes(root, [2])

    assert on_ranks(work) == [0, 0]


if __name__ == "__main__":
    importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None  # it serves inference only
    torch.optim.AdamW([torch.zeros(1)])  # which imports much that the forks then need not
    {"kill": kill, "full": full, "nodes": two_nodes, "async": asynchronous}[sys.argv[1]](
        Path(sys.argv[2]), *sys.argv[3:]
    )
