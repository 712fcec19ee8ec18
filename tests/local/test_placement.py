"""Starting ranks, and sharing a GPU. Only the number of GPUs and NCCL's trial are made up."""

import pytest

from deepspeed_ext.verify import launcher, placement

RANK = "import os, sys, time; rank = int(os.environ['RANK']); "


def test_a_failed_rank_ends_the_others_and_gives_its_status(monkeypatch):
    monkeypatch.setattr(launcher, "_GRACE_SECONDS", 0.1)
    assert launcher.run_ranks(["-c", RANK + "sys.exit(7) if rank else time.sleep(999)"], [{}, {}]) == 7
    assert launcher.run_ranks(["-c", RANK + "rank and os.kill(os.getpid(), 9)"], [{}, {}]) == 137


def test_the_time_limit():
    assert launcher.run_ranks(["-c", RANK + "time.sleep(999 * rank)"], [{}, {}], time_limit=0.3) == launcher.TIMED_OUT


@pytest.mark.parametrize(
    ("gpus", "share", "trial", "where"),
    [
        (2, True, "1 / 0", "with a GPU each"),
        (0, True, "1 / 0", "on the CPU, over gloo"),
        (1, False, "1 / 0", "on the CPU, over gloo"),
        (1, True, RANK + "assert os.environ['NCCL_HOSTID'] == f'rank-{rank}'", "that share one GPU, over NCCL"),
        (1, True, "1 / 0", "that share one GPU, over gloo with CUDA tensors (NCCL failed its trial)"),
        (1, True, RANK + "time.sleep(999)", "that share one GPU, over gloo with CUDA tensors (NCCL failed its trial)"),
    ],
)
def test_where_two_ranks_go(gpus, share, trial, where, monkeypatch):
    monkeypatch.setattr(placement, "device_count", lambda: gpus)
    monkeypatch.setattr(placement, "_NCCL_TRIAL", trial)
    monkeypatch.setattr(placement, "_TRIAL_SECONDS", 0.3 if "sleep" in trial else 60)
    placed = placement.place(2, share)
    assert str(placed) == f"2 ranks {where}"
    assert ("share" in where) == all(own.get("LOCAL_RANK") == "0" for own in placed.environments)
    assert ("CUDA tensors" in where) == ("deepspeed_ext.verify.over_gloo" in placed.prefix)
