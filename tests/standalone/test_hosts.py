"""Our own links between the hosts: they find their address, connect few peers, and end with the default group."""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from launching import ROOT, free_port, output_of, run, started

JOB = Path(__file__).with_name("job.py")
ADDRESSES = ("192.0.2.1", "192.0.2.2")  # they exist only inside the namespaces


@pytest.fixture
def two_hosts():
    if os.geteuid() != 0 or not shutil.which("ip"):
        pytest.skip("network namespaces need root and iproute2")
    hosts = [f"deepspeed-ext-test-{os.getpid()}-{number}" for number in range(2)]
    with contextlib.ExitStack() as undo:
        for host in hosts:
            subprocess.run(["ip", "netns", "add", host], check=True)
            undo.callback(subprocess.run, ["ip", "netns", "delete", host])
        commands = [(hosts[0], f"link add wire type veth peer name wire netns {hosts[1]}")]
        for host, address in zip(hosts, ADDRESSES, strict=True):
            commands += [
                (host, "link set lo up"),
                (host, f"address add {address}/24 dev wire"),
                (host, "link set wire up"),
            ]
        for host, command in commands:
            subprocess.run(["ip", "-netns", host, *command.split()], check=True)
        yield hosts


@pytest.mark.slow
@pytest.mark.long
def test_hosts_whose_names_resolve_to_loopback(two_hosts):
    """The simulated backend stands for NCCL. The first host knows itself only as localhost, as a container does."""
    port = free_port()

    def start(rank):
        named_localhost = ["unshare", "--uts", "sh", "-c", 'hostname localhost && exec "$@"', "-"]
        job = ["env", "-u", "GLOO_SOCKET_IFNAME", sys.executable, "-m", "simulated", JOB]
        place = {"RANK": str(rank), "LOCAL_RANK": "0", "WORLD_SIZE": "2", "MASTER_PORT": port}
        return started(
            ["ip", "netns", "exec", two_hosts[rank], *named_localhost, *job],
            MASTER_ADDR=ADDRESSES[0] if rank else "localhost",
            PYTHONPATH=f"{ROOT}:{ROOT / 'tests'}",
            **place,
        )

    with start(0) as first, start(1) as second:
        assert "trained rank 0 of 2" in output_of(first) and "trained rank 1 of 2" in output_of(second)


FEW_PEERS = """
import os, sys, psutil, torch.distributed as dist
from deepspeed_ext.comm.hosts import Hosts
SIZE, children = 10, []
for rank in range(SIZE):
    if pid := os.fork():
        children.append(pid)
        continue
    dist.init_process_group("cuda:gloo", f"tcp://127.0.0.1:{sys.argv[1]}", rank=rank, world_size=SIZE)
    links = lambda: sum(link.status == "ESTABLISHED" for link in psutil.Process().net_connections())
    hosts = Hosts.of(list(range(SIZE)))
    hosts.store.add("ready", 1)
    before = links()
    assert hosts.union(1 << rank, 2, "test") == (1 << SIZE) - 1
    print(f"{links() - before} peers\\n" * (rank > 0), end="", flush=True)
    hosts.union(0, 1, "end")
    os._exit(0)
sys.exit(any(os.waitpid(pid, 0)[1] for pid in children))
"""


def test_beside_a_devices_backend_a_rank_connects_only_the_peers_that_it_uses():
    assert run([sys.executable, "-c", FEW_PEERS, free_port()]).count("6 peers") == 9  # at distances 1, 2 and 4


def on_two_ranks(program):
    """With no launcher, so that the first rank holds the store."""
    place = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    command = [sys.executable, "-c", program]
    with (
        started(command, RANK="0", LOCAL_RANK="0", **place) as first,
        started(command, RANK="1", LOCAL_RANK="1", **place) as second,
    ):
        return output_of(first), output_of(second)


RESTARTING = """
import gc, os, time, deepspeed, psutil, torch, torch.distributed as dist, deepspeed_ext
from deepspeed.utils import groups
usage, process = [], psutil.Process()
for _ in range(3):
    model = torch.nn.Linear(4, 4)
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 2}}
    engine = deepspeed_ext.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)[0]
    engine.backward(engine(torch.ones(1, 4)).sum())
    assert engine.grads.norms()["bias"] == 2
    engine.step()
    engine.destroy()
    del engine, model
    dist.barrier()
    dist.destroy_process_group()
    groups._WORLD_GROUP = deepspeed.comm.comm.cdb = None  # what DeepSpeed itself keeps
    gc.collect()
    time.sleep(2)
    usage.append((process.num_threads(), process.num_fds()))
assert usage[2] == usage[1] == usage[0], usage
print("restarted")
"""


@pytest.mark.slow
@pytest.mark.long
def test_a_new_default_group_on_the_same_port_works_and_nothing_leaks():
    assert all("restarted" in output for output in on_two_ranks(RESTARTING))


READING_AFTER_THE_OTHERS_END = """
import time, deepspeed, torch, torch.distributed as dist, deepspeed_ext
from deepspeed.utils import groups
model = torch.nn.Linear(400, 400)
torch.nn.init.ones_(model.weight)
config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}
engine = deepspeed_ext.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)[0]
dist.barrier()
if dist.get_rank() == 0:
    time.sleep(1)
    print("sum", deepspeed_ext.full_param(model.weight).sum().item())
engine.destroy()
del engine
groups._WORLD_GROUP = deepspeed.comm.comm.cdb = None  # so that the group really goes
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_a_rank_reads_while_the_other_destroys_the_process_group():
    assert "sum 160000" in on_two_ranks(READING_AFTER_THE_OTHERS_END)[0]
