"""Building on first use: once for many ranks, after a killed build, and with no compiler."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import pytest

USE_KERNELS = """
import torch
from deepspeed_ext import ops
from deepspeed_ext.ops.kernels import kernels_for
for _ in range(2):
    assert ops.flatten([torch.ones(3)], torch.empty(4), 2, 0.5).tolist() == [0.5, 0.5, 0.5, 0]
print(kernels_for(torch.device("cpu")))
"""


def start(cache, code=USE_KERNELS, **environment):
    return subprocess.Popen(
        [sys.executable, "-u", "-c", code],  # unbuffered, so that both streams keep their order
        env={**os.environ, "TORCH_EXTENSIONS_DIR": str(cache), "CUDA_VISIBLE_DEVICES": "", **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


@pytest.mark.slow
@pytest.mark.long
def test_a_killed_build_blocks_nobody_and_ranks_build_once(tmp_path):
    calls, compiler = tmp_path / "calls", tmp_path / "compiler"
    compiler.write_text(f'#!/bin/sh\necho "$@" >> {calls}\nexec c++ "$@" -O0\n')
    compiler.chmod(0o755)
    victim = start(tmp_path, CXX=str(compiler))
    while not calls.exists():
        assert victim.poll() is None, victim.stdout.read()
        time.sleep(0.05)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(victim.pid, signal.SIGKILL)
    victim.communicate()
    assert not list(tmp_path.rglob("*.so"))

    ranks = [start(tmp_path, CXX=str(compiler)) for _ in range(3)]
    assert [rank.communicate()[0].strip() for rank in ranks] == ["native"] * 3
    assert calls.read_text().count("-shared") == 1


@pytest.mark.slow
@pytest.mark.long
def test_the_kernels_build_without_pythons_headers(tmp_path):
    code = f"import sysconfig, torch\nsysconfig.get_path = lambda name: {str(tmp_path)!r}\n{USE_KERNELS}"
    code += 'print(kernels_for(torch.device("cpu")).flatten)'
    assert start(tmp_path, code, CXX="c++").communicate()[0].split() == ["native", "deepspeed_ext.flatten.default"]


def test_without_a_compiler_there_is_one_warning_or_an_error_on_demand(tmp_path):
    code = USE_KERNELS + 'kernels_for(torch.device("cpu"), "native")'
    output = start(tmp_path, code, CXX="no-such-compiler").communicate()[0]
    assert output.count("deepspeed_ext: using slower torch operations") == 1
    assert "torch" in output.splitlines()
    assert "KernelError" in output and "'no-such-compiler' was not found" in output.splitlines()[-1]
