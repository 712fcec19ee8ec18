"""The package, installed outside the checkout in each way that users install it, does `verify`, `plan` and `run`."""

import json
import shutil
import sys

import pytest
from config_files import for_trainer
from launching import ROOT, run

import deepspeed_ext

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]
PIP, OFFLINE = [sys.executable, "-m", "pip"], ["--no-deps", "--no-build-isolation", "--no-index"]
CONFIG = for_trainer(3) | {"fp16": {}, "optimizer": {"type": "AdamW", "params": {"lr": "auto", "torch_adam": True}}}


def wheel(source, folder):
    run([*PIP, "wheel", *OFFLINE, "--wheel-dir", folder, source])
    return folder / f"deepspeed_ext-{deepspeed_ext.__version__}-py3-none-any.whl"


def sdist(source, folder):
    run(
        [sys.executable, "-c", f"from setuptools import build_meta; build_meta.build_sdist({str(folder)!r})"],
        cwd=source,
    )
    return folder / f"deepspeed_ext-{deepspeed_ext.__version__}.tar.gz"


def git_url(source, folder):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for step in (["init"], ["add", "."], [*identity, "commit", "-m", "Copy"]):
        run(["git", *step], cwd=source)
    return f"git+file://{source}"


@pytest.fixture
def site(tmp_path_factory):
    """The same folder for all, so that the kernels are built once."""
    yield (folder := tmp_path_factory.getbasetemp() / "site")
    shutil.rmtree(folder, ignore_errors=True)


@pytest.mark.parametrize("package", [wheel, *(pytest.param(each, marks=pytest.mark.long) for each in (sdist, git_url))])
def test_the_commands_work(package, site, tmp_path):
    (source := tmp_path / "source").mkdir()
    for name in ("deepspeed_ext", "csrc", "setup.py", "pyproject.toml", "README.md"):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
    run([*PIP, "install", *OFFLINE, "--target", site, package(source, tmp_path)])
    shutil.rmtree(source)
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | {"deepspeed_ext": {"kernels": "native"}}))

    outside = {"cwd": tmp_path, "PYTHONPATH": str(site)}
    assert run([sys.executable, "-c", "import deepspeed_ext; print(deepspeed_ext.__file__)"], **outside).startswith(
        str(site)
    )
    output = run([site / "bin/deepspeed-ext", "verify", "--config=config.json"], **outside)
    assert "PASSED" in output and f"deepspeed_ext {deepspeed_ext.__version__}" in output
    (tmp_path / "own.py").write_text("import torch\ndef model():\n    return torch.nn.Embedding(1024, 1024)")
    plan = ["plan", "own:model", "--config=config.json", "--gpus=8", "--tokens=16", "--gpu-memory=1"]
    assert "It fits in 1 GiB" in run([site / "bin/deepspeed-ext", *plan], **outside)
    check = "import deepspeed; print(deepspeed.initialize.__module__)"
    assert "deepspeed_ext.entry" in run(
        [site / "bin/deepspeed-ext", "run", "--", sys.executable, "-c", check], **outside
    )
