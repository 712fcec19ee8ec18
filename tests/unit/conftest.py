"""These tests run under scripts/launch: every rank runs every test, in the same order."""

import collections
import datetime
import functools
import gc
import os
import shutil
import sys
import tempfile
from pathlib import Path

import deepspeed
import harness
import pytest
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.ops.op_builder import AsyncIOBuilder
from deepspeed.runtime import torch_autocast
from deepspeed.utils import groups
from nvme import SMALLEST_SWAP
from pairwise import pairwise

from deepspeed_ext.compat.releases import await_every_gather
from deepspeed_ext.patching import Patches
from deepspeed_ext.runtime.launch import prepare_environment

TORCH_LINEAR = torch.nn.functional.linear
QUICK_RANKS = 2  # of `make test`


def pytest_configure(config):
    if os.environ.get("RANK", "0") != "0":  # one rank shows progress; all report their failures
        config.option.verbose = -2


def pytest_report_teststatus(report):
    if os.environ.get("RANK", "0") != "0" and not report.failed:
        return report.outcome if report.when == "call" else "", "", ""


def parameters(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def rank_counts(item):
    if mark := item.get_closest_marker("ranks"):
        return mark.args
    # A third rank adds uneven partitions. To save time, the differential test alone tries them in these set-ups.
    setup = parameters(item).get("setup")
    return (2,) if setup and (setup.stage == 0 or (setup.precision != "fp32" and not setup.offload)) else (2, 3)


def usual_cases(items, size):
    """Of the items of one test function that are not marked as slow, those that run on so many ranks."""
    items = [item for item in items if not item.get_closest_marker("slow") and size in rank_counts(item)]
    if size != QUICK_RANKS and not any(item.get_closest_marker("ranks") for item in items):
        return items[-1:]
    if any(item.get_closest_marker("pairwise") for item in items):
        return [items[position] for position in pairwise([parameters(item) | {"ranks": QUICK_RANKS} for item in items])]
    return items


@pytest.hookimpl(tryfirst=True)  # before -m reads the marks
def pytest_collection_modifyitems(config, items):
    size = int(os.environ.get("WORLD_SIZE", "1"))
    by_function = collections.defaultdict(list)
    for item in items:
        by_function[item.nodeid.partition("[")[0]].append(item)
    wanted = {item for item in items if item.get_closest_marker("slow") or os.environ.get("EVERY_CASE")}
    for of_function in by_function.values():
        wanted.update(usual_cases(of_function, size))
        for item in set(of_function) - set(usual_cases(of_function, QUICK_RANKS)):
            item.add_marker("slow")
    for item in items if size != QUICK_RANKS else ():
        if not item.get_closest_marker("ranks"):
            item.add_marker("long")
    fits = [size in rank_counts(item) and item in wanted for item in items]
    config.hook.pytest_deselected(items=[item for item, fit in zip(items, fits, strict=True) if not fit])
    items[:] = [item for item, fit in zip(items, fits, strict=True) if fit]


@pytest.fixture(scope="session", autouse=True)
def process_group():
    torch.set_num_threads(1)
    if harness.DEVICE.type == "cpu":
        get_accelerator().is_fp16_supported = lambda: True  # it is only slow
    # That op serves inference only. It takes 45 s to build, and leaves its buffers in /dev/shm.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    await_every_gather(Patches())  # or the stock engines of old releases would be no reference on gloo
    prepare_environment(port=0)
    get_accelerator().set_device(int(os.environ["LOCAL_RANK"]))
    torch.backends.cudnn.allow_tf32 = False  # the tolerances are those of fp32
    deepspeed.init_distributed(timeout=datetime.timedelta(seconds=harness.GROUP_TIMEOUT))
    gc.freeze()


@pytest.fixture(autouse=True)
def cheap_garbage_collection():
    """DeepSpeed collects garbage for each engine, which would walk all that was imported: 0.1 s each time."""
    modules = len(sys.modules)
    yield
    if len(sys.modules) > modules + 20:
        gc.collect()
        gc.freeze()


@pytest.fixture(autouse=True)
def isolation():
    """DeepSpeed keeps process-wide state."""
    before = {name: value for name, value in vars(groups).items() if name in ("mpu", "mesh_device") or name.isupper()}
    yield
    harness.destroy_engines()
    torch.nn.functional.linear = TORCH_LINEAR
    vars(torch_autocast).update(TORCH_AUTOCAST_INITIALIZED=False, TORCH_AUTOCAST_DTYPE=None)  # global up to 0.20.2
    del before["_WORLD_GROUP"]
    vars(groups).update(before)
    dist.barrier()


@pytest.fixture
def swapping(monkeypatch):
    """Lets the engines of tests/nvme.py swap their small tensors."""
    if not can_swap():
        pytest.skip("DeepSpeed's NVMe offload needs libaio-dev")
    for module in ("optimizer_utils", "partitioned_param_swapper"):
        monkeypatch.setattr(f"deepspeed.runtime.swap_tensor.{module}.MIN_AIO_BYTES", SMALLEST_SWAP)


@functools.cache
def can_swap():
    return AsyncIOBuilder().is_compatible() and AsyncIOBuilder().load()


@pytest.fixture
def shared_path():
    """One temporary folder for all ranks."""
    path = [tempfile.mkdtemp() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(path)
    yield Path(path[0])
    dist.barrier()
    if dist.get_rank() == 0:
        shutil.rmtree(path[0])
