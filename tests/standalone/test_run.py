"""`deepspeed-ext run`, around programs that know nothing of us."""

import json
import os
import signal
import sys

import psutil
import pytest
from launching import PROGRAMS, ROOT, free_port, output_of, run, started

from deepspeed_ext.cli import main
from deepspeed_ext.config.orders import VARIABLE, Orders

RUN = ["deepspeed-ext", "run"]
STACK = """
import sys, torch
from deepspeed import initialize
model = torch.nn.Linear(5, 3)
config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 2}}
config["deepspeed_ext"] = {"monitor": {"every": 9}}
engine, *_ = initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
for step in range(4):
    engine.backward(engine(torch.ones(1, 5)).sum())
    engine.step()
sys.stdout.write(f"the user's own has run: {sys.customized}\\n")  # print() writes in pieces, which ranks mix
"""

# Stands in for ssh to each node: a shell on this machine that has only the variables which the launcher exports.
PDSH = """#!/bin/bash
shift 5
for node in 0 1; do env -u PYTHONPATH -u PYTHON_DEEPSPEED_EXT_RUN bash -c "${*//%n/$node}" & done
wait -n && wait -n
"""


def on_two_nodes(folder):
    (folder / "hostfile").write_text("first slots=1\nsecond slots=1\n")
    (folder / "pdsh").write_text(PDSH)
    (folder / "pdsh").chmod(0o755)
    stale = Orders({"monitor.every": 3}, [], "", "").encoded()  # as accelerate leaves them
    (folder / ".deepspeed_env").write_text(f"PYTHONPATH={folder}/own:{ROOT}\n{VARIABLE}={stale}\n")
    address = ["--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    return [
        "env",
        f"PATH={folder}:{PROGRAMS}:{os.environ['PATH']}",
        "deepspeed",
        "--hostfile=hostfile",
        "--no_ssh_check",
        *address,
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    "launcher",
    ["torchrun", *(pytest.param(name, marks=pytest.mark.long) for name in ("deepspeed on two nodes", "accelerate"))],
)
def test_the_engine_its_keys_and_hooks_reach_every_rank(launcher, tmp_path):
    (tmp_path / "own").mkdir()
    (tmp_path / "own" / "sitecustomize.py").write_text("import sys; sys.customized = True")
    (tmp_path / "own" / "stack.py").write_text(STACK)
    (tmp_path / "hooks.py").write_text(
        "def show(engine): print(f'hook {engine.global_rank} {engine.grads.global_norm():.3f}')"
    )
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = {
        "torchrun": ["torchrun", "--nproc-per-node=2", *address],
        "deepspeed on two nodes": on_two_nodes(tmp_path),
        "accelerate": [
            "accelerate",
            "launch",
            "--multi_gpu",
            "--num_processes=2",
            f"--main_process_port={free_port()}",
        ],
    }[launcher]
    options = ["--set", "monitor.every=2", "--set", "monitor.path=my grads.jsonl", "--step-hook", "hooks:show"]
    output = run([*RUN, *options, "--", *command, "own/stack.py"], cwd=tmp_path, PYTHONPATH=f"{tmp_path}/own:{ROOT}")
    assert output.count("the engine is on, at ZeRO stage 2") == 1 and "no engine was built" not in output
    assert output.count("hook 0 4.243") == output.count("hook 1 4.243") == 4 and output.count("has run: True") == 2
    assert [json.loads(line)["step"] for line in (tmp_path / "my grads.jsonl").read_text().splitlines()] == [2, 4]
    assert (tmp_path / ".deepspeed_env").read_text() == f"PYTHONPATH={tmp_path}/own:{ROOT}\n"


@pytest.mark.slow
def test_a_program_that_imports_us_first_and_a_module_under_dash_m(tmp_path):
    check = "import deepspeed; assert deepspeed.initialize is deepspeed_ext.initialize"
    run([*RUN, "--", sys.executable, "-c", f"import deepspeed_ext; deepspeed_ext.full_param; {check}"])
    (tmp_path / "tool.py").write_text(f"import sys, deepspeed_ext; {check}; print(__name__, sys.argv[1:])")
    assert "__main__ ['-x']" in run([sys.executable, "-m", "deepspeed_ext", "tool", "-x"], cwd=tmp_path)


def test_the_orders_need_no_quoting_in_a_shell():
    assert all(Orders({"a": "b; 'c'" * size}, [], "/a b", "").encoded().isalnum() for size in range(6))


def test_other_processes_load_nothing_and_the_status_is_passed_on():
    program = "import sys; sys.exit(3 + any(name.startswith(('deepspeed', 'torch')) for name in sys.modules))"
    with started([*RUN, "--", sys.executable, "-c", program]) as process:
        output = output_of(process, succeeds=False)
    assert "failed with status 3" in output and "PYTHONPATH" not in output and process.returncode == 3


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_signals_are_passed_on(number):
    program = (
        f"import signal, sys; signal.signal({number:d}, lambda *_: sys.exit(7)); print(flush=True); signal.pause()"
    )
    with started([*RUN, "--", sys.executable, "-c", program]) as process:
        process.stdout.readline()
        process.send_signal(number)
        assert process.wait() == 7


@pytest.mark.skipif(os.geteuid() != 0, reason="it needs a namespace of process ids")
def test_as_a_containers_entry_point():
    program = """
import os, signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
orphan = int(os.popen("sleep 0.1 >&- & echo $!").read())
try:
    for _ in range(600):
        time.sleep(0.05), os.kill(orphan, 0)
except ProcessLookupError:
    print("the orphan is buried", flush=True)
    time.sleep(30)
"""
    with started(["unshare", "--pid", "--fork", *RUN, "--", sys.executable, "-c", program]) as process:
        assert "buried" in process.stdout.readline()
        psutil.Process(process.pid).children()[0].terminate()
        assert process.wait() == 7


def test_a_terminals_interrupt_arrives_once_and_its_hang_up_arrives():
    program = """
import signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, awaited := [signal.SIGINT, signal.SIGHUP])
print(flush=True)
print(first := signal.sigtimedwait(awaited, 30).si_signo, flush=True)
sys.exit(10 * first + signal.sigtimedwait(awaited, 30).si_signo)
"""
    terminal, device = os.openpty()
    on_it = ["sh", "-c", f'exec setsid --ctty --wait "$@" < {os.ttyname(device)}', "-"]
    with started([*on_it, *RUN, "--", sys.executable, "-c", program]) as process:
        process.stdout.readline()
        os.write(terminal, b"\x03")
        process.stdout.readline()
        os.close(device), os.close(terminal)
        assert process.wait() == 10 * signal.SIGINT + signal.SIGHUP


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--set", "monitor.evry=1", "--", "true"], 1, "Did you mean 'every'"),
        (["--set", "sync=never", "--", "true"], 1, '"deepspeed_ext.sync" must be'),
        (["--set", "monitor", "--", "true"], 1, "KEY=VALUE"),
        (["--step-hook", "hooks", "--", "true"], 1, "MODULE:FUNCTION"),
        (["--", "no-such-command"], 127, "cannot start 'no-such-command'"),
        (["--", "true"], 0, "keep PYTHONPATH"),
        (["--", "sh", "-c", "kill -9 $$"], 137, "no engine"),
    ],
)
def test_mistakes_are_named(arguments, status, message, capsys):
    assert main(["run", *arguments]) == status and message in capsys.readouterr().err
