"""`scripts/gpu-check` ends in time whatever hangs, and leaves one archive."""

import sys
import tarfile

import pytest
from launching import run


@pytest.mark.slow
def test_a_check_that_outlasts_the_limit_is_killed(tmp_path):
    output = run([sys.executable, "scripts/gpu-check", "unit-2", "--seconds=16", f"--out={tmp_path}"], succeeds=False)
    with tarfile.open(tmp_path / "gpu-check.tar.gz") as archive:
        assert "TIMED OUT" in archive.extractfile("gpu-check/summary.txt").read().decode()
        assert "gpu-check/unit-2.log" in archive.getnames() and "rehearsal" in output
