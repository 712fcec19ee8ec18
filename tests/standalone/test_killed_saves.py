"""Whenever a rank is killed in a save, or its disk fills, the folder holds one whole checkpoint."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from launching import run

pytestmark = pytest.mark.slow
PROGRAM = [sys.executable, Path(__file__).with_name("killed_saves.py")]


@pytest.mark.parametrize(("victim", "disks"), [(0, "nfs"), pytest.param(1, "local", marks=pytest.mark.long)])
def test_a_kill_at_each_moment_of_a_save_under_a_used_tag(victim, disks, tmp_path):
    output = run([*PROGRAM, "kill", tmp_path, victim, disks])
    assert int(re.search(r"killed (\d+) times", output)[1]) > 8
    assert "resumed at step 1" in output and "resumed at step 2" in output


@contextlib.contextmanager
def mounted(source, place, *options):
    if not shutil.which("bindfs") or not os.access("/dev/fuse", os.W_OK):
        pytest.skip("it needs FUSE and bindfs")
    source.mkdir(exist_ok=True), place.mkdir()
    if subprocess.run(["bindfs", "--no-allow-other", *options, source, place]).returncode:
        pytest.skip("this machine allows no FUSE mount")
    try:
        yield
    finally:
        subprocess.run(["fusermount", "-uz", place], check=True)


@pytest.mark.long
def test_a_kill_at_each_moment_on_a_mount_that_renames_nothing(tmp_path):
    with mounted(tmp_path / "bucket", tmp_path / "shared", "--rename-deny", "--chmod-deny"):
        output = run([*PROGRAM, "kill", tmp_path, 0, "bucket"])
    assert "resumed at step 1" in output and "resumed at step 2" in output


@pytest.mark.parametrize("options", [[], ["--rename-deny"]], ids=["renames", "does not"])
def test_nodes_that_remember_missing_names(options, tmp_path):
    options = ["-o", "negative_timeout=60", *options]
    with (
        mounted(tmp_path / "disk", tmp_path / "node0", *options),
        mounted(tmp_path / "disk", tmp_path / "node1", *options),
    ):
        run([*PROGRAM, "nodes", tmp_path])


@pytest.mark.skipif(os.geteuid() != 0, reason="a small disk must be mounted")
def test_a_full_disk(tmp_path):
    on_a_small_disk = ["unshare", "--mount", "sh", "-c", f'mount -t tmpfs -o size=1m none {tmp_path} && exec "$@"', "-"]
    run([*on_a_small_disk, *PROGRAM, "full", tmp_path])


def test_deepspeeds_asynchronous_writer(tmp_path):
    run([*PROGRAM, "async", tmp_path])
