"""`scripts/gpu-check` ends in time whatever hangs, and leaves one archive."""

import runpy
import sys
import tarfile
import threading

import pytest
from launching import ROOT, run


@pytest.mark.slow
def test_a_check_that_outlasts_the_limit_is_killed(tmp_path):
    output = run([sys.executable, "scripts/gpu-check", "unit-2", "--seconds=16", f"--out={tmp_path}"], succeeds=False)
    with tarfile.open(tmp_path / "gpu-check.tar.gz") as archive:
        assert "TIMED OUT" in archive.extractfile("gpu-check/summary.txt").read().decode()
        assert "gpu-check/unit-2.log" in archive.getnames() and "rehearsal" in output


def test_two_checks_of_several_ranks_run_at_once_and_hold_up_no_others():
    script = runpy.run_path(str(ROOT / "scripts/gpu-check"))
    checks = {name: check for name, check in script["first_checks"](gpus=1).items() if not check.runs_alone}
    single = [name for name, check in checks.items() if check.ranks < 2]
    first_wave, threads = threading.Barrier(len(single) + 2), set()

    def run_check(name):
        if name in single:
            first_wave.wait(60)
        elif threading.current_thread() not in threads:
            threads.add(threading.current_thread())
            first_wave.wait(60)
        return name

    assert script["side_by_side"](checks, run_check, at_once=len(checks)) == {name: name for name in checks}
    assert len(threads) == 2


def test_every_check_names_files_that_exist():
    checks = runpy.run_path(str(ROOT / "scripts/gpu-check"))["first_checks"](gpus=1)
    paths = [word for check in checks.values() for word in check.module.split() if word.startswith("tests/")]
    assert paths and [path for path in paths if not (ROOT / path).exists()] == []
