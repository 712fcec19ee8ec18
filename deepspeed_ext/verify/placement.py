"""Decides which device each rank on this machine gets, and over which backend the ranks talk."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from .launcher import run_ranks

_TRIAL_SECONDS = 60
_NCCL_TRIAL = """
import os, torch, torch.distributed as dist
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl", device_id=torch.device("cuda", torch.cuda.current_device()))
for group in (None, dist.new_group()):
    dist.all_reduce(ones := torch.ones(1 << 20, device="cuda"), group=group)
    assert (ones == dist.get_world_size()).all()
dist.destroy_process_group()
"""
# NCCL refuses two ranks on one GPU unless it takes them for different hosts, which then talk through sockets.
_AS_SEPARATE_HOSTS = {
    "NCCL_NET": "Socket",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_MNNVL_ENABLE": "0",
    "NCCL_NVLS_ENABLE": "0",
}


@dataclass(frozen=True)
class Placement:
    where: str
    environments: list[dict[str, str]]
    prefix: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{len(self.environments)} rank{'s' * (len(self.environments) > 1)} {self.where}"

    def run(self, arguments: Sequence[str], time_limit: float = float("inf")) -> int:
        """Run Python with `arguments` on every rank."""
        return run_ranks([*self.prefix, *arguments], self.environments, time_limit)


def device_count() -> int:
    if os.environ.get("DS_ACCELERATOR") == "cpu":
        return 0
    import torch

    return torch.accelerator.device_count() if torch.accelerator.is_available() else 0


def place(ranks: int, share: bool, backend: str = "") -> Placement:
    """With too few devices, the ranks `share` them, or else run on the CPU. A trial chooses a missing `backend`."""
    devices = device_count()
    if devices >= ranks:
        return Placement("with a GPU each", [{}] * ranks)
    if not devices or not share:
        return Placement("on the CPU, over gloo", [{"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}] * ranks)
    sharing = f"that share {'one GPU' if devices == 1 else f'{devices} GPUs'}"
    on_devices = [{"LOCAL_RANK": str(rank % devices)} for rank in range(ranks)]
    on_hosts = [own | _AS_SEPARATE_HOSTS | {"NCCL_HOSTID": f"rank-{rank}"} for rank, own in enumerate(on_devices)]
    if backend == "nccl" or (not backend and run_ranks(["-c", _NCCL_TRIAL], on_hosts, _TRIAL_SECONDS) == 0):
        return Placement(f"{sharing}, over NCCL", on_hosts)
    reason = " (NCCL failed its trial)" * (not backend)
    return Placement(f"{sharing}, over gloo with CUDA tensors{reason}", on_devices, ("-m", f"{__package__}.over_gloo"))
