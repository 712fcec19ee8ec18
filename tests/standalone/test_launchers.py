import base64
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from launching import ROOT, deepspeed_launcher, free_port, output_of, run, started

JOB = Path(__file__).with_name("job.py")
pytestmark = pytest.mark.slow


def assert_trained(output, size):
    for rank in range(size):
        assert f"trained rank {rank} of {size} at 127.0.0.1" in output, output[-3000:]


@pytest.mark.long
def test_deepspeed_launcher_runs_an_unedited_script():
    assert_trained(run([*deepspeed_launcher(), "--module", "deepspeed_ext", JOB, "unedited"]), 2)


def test_torchrun_and_a_rank_that_reads_after_the_other_has_ended():
    command = ["torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    assert_trained(run([*command, JOB, "read at the end"]), 2)


@pytest.mark.long
def test_mpirun():
    """Open MPI 5 refuses the loopback interface while there is another, so it gets a network of its own."""
    # DeepSpeed asks `hostname -I` for an address.
    steps = ["link set lo up", "link add own type veth", "address add 10.0.0.1/24 dev own", "link set own up"]
    script = " && ".join([*(f"ip {step}" for step in steps), 'exec "$@"'])
    alone = ["unshare", "--map-root-user", "--net", "sh", "-c", script, "sh"]
    if subprocess.run([*alone, "true"], capture_output=True).returncode:
        pytest.skip("needs iproute2, and the right to make a network namespace")
    command = ["mpirun", "-np", "2", "--mca", "btl", "self,sm", "--oversubscribe", "--bind-to", "none"]
    command += ["--allow-run-as-root", sys.executable, JOB]
    assert_trained(run([*alone, *command], MASTER_ADDR="127.0.0.1", MASTER_PORT=free_port()), 2)


@pytest.mark.long
def test_two_nodes():
    """The per-node launcher that `deepspeed` starts over ssh."""
    world = base64.urlsafe_b64encode(json.dumps({"first": [0], "second": [0]}).encode()).decode()
    command = [sys.executable, "-m", "deepspeed.launcher.launch", f"--world_info={world}", "--master_addr=127.0.0.1"]
    command += [f"--master_port={free_port()}"]
    with started([*command, "--node_rank=0", JOB]) as first, started([*command, "--node_rank=1", JOB]) as second:
        assert_trained(output_of(first) + output_of(second), 2)


@pytest.mark.long
def test_agents_that_count_restarts_differently():
    """As on two nodes, after one of them has failed."""
    port = free_port()
    first, second = (unsupervised(rank, port, "train", TORCHELASTIC_RESTART_COUNT=str(rank)) for rank in range(2))
    with first as first, second as second:
        assert_trained(output_of(first) + output_of(second), 2)


def test_two_engines_end_quietly():
    program = "import torch, deepspeed_ext; model = torch.nn.Linear(2, 2); engines = [deepspeed_ext.initialize("
    program += "model=model, config={'train_batch_size': 1, 'zero_optimization': {'stage': 3}}) for _ in range(2)]"
    assert "Exception ignored" not in run([sys.executable, "-c", program], MASTER_PORT=free_port())


def unsupervised(rank, port, mode, **more):
    """With no launcher to end the survivors."""
    place = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
    return started([sys.executable, JOB, mode], MASTER_PORT=port, **place, **more)


@pytest.mark.timeout(90)
@pytest.mark.parametrize("mode", ["die", "stall"])
def test_a_killed_or_stalled_rank_ends_the_other(mode):
    port = free_port()
    with unsupervised(0, port, mode) as survivor, unsupervised(1, port, mode):
        output = output_of(survivor, succeeds=False)
    assert "lost contact while waiting for rank 1" in output and (mode == "die" or "the 8 s of" in output)


def test_a_failure_on_one_rank_fails_the_test_run(tmp_path):
    (tmp_path / "test_one.py").write_text("import os\ndef test_one():\n    assert os.environ['RANK'] == '0'\n")
    output = run([ROOT / "scripts/launch", 2, "--module", "pytest", "-q", "test_one.py"], succeeds=False, cwd=tmp_path)
    assert "assert '1' == '0'" in output and "1 failed" in output and "1 passed" in output


def test_our_launcher_frees_the_shared_memory_that_deepspeed_leaves():
    program = "import os, deepspeed; deepspeed.init_distributed(); print('port', os.environ['MASTER_PORT'], "
    program += "*os.listdir('/dev/shm'))"
    output = run([ROOT / "scripts/launch", 1, "-c", program])
    port = re.search(r"^port (\d+)", output, re.MULTILINE)[1]
    assert f"_{port}_0" in output and not list(Path("/dev/shm").glob(f"*_{port}_*"))
