"""`pytest -p simulated`: the tests run on the device, and each fails on any fault that the device finds."""

import functools
import inspect
import os
import re
import sys
import warnings
from typing import Any

import pytest

from . import install, take_faults
from .in_torch import BARRIER_WARNING

SINGLES_OUT_A_RANK = re.compile(r"(\brank|\brank\(\)) [=!]= |\bif (not )?rank\(\)")
NO_SPARSE_KERNEL = re.compile("Sparse(PrivateUse1|sim)")
RAN_STOCK_ENGINE = pytest.StashKey[bool]()


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests() -> None:
    install()


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("filterwarnings", f"ignore:{BARRIER_WARNING}")


def pytest_report_header() -> str:
    return "device: simulated"


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items: list[pytest.Item]):
    """One GPU is a common set-up with a code path of its own, so tests that name no numbers of ranks run on one too."""
    if os.environ.get("WORLD_SIZE") == "1":
        for item in items:
            if not item.get_closest_marker("ranks") and not item.get_closest_marker("slow"):
                item.add_marker(pytest.mark.ranks(1))
                if isinstance(item, pytest.Function) and SINGLES_OUT_A_RANK.search(inspect.getsource(item.function)):
                    item.add_marker(pytest.mark.skip("it needs a second rank"))
    yield


@pytest.fixture(autouse=True)
def _skip_under_accelerate(monkeypatch: pytest.MonkeyPatch) -> None:
    def skip(*_: object, **__: object) -> None:
        pytest.skip("Accelerate and Trainer do not know the simulated device")

    if "accelerate" in sys.modules:
        monkeypatch.setattr("accelerate.state.PartialState._prepare_backend", skip)


@pytest.fixture(autouse=True)
def _notice_stock_engines(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> None:
    from deepspeed import DeepSpeedEngine

    step = DeepSpeedEngine.step

    def noticed_step(engine: DeepSpeedEngine, *args: Any, **kwargs: Any) -> Any:
        if type(engine) is DeepSpeedEngine:
            request.node.stash[RAN_STOCK_ENGINE] = True
        return step(engine, *args, **kwargs)

    monkeypatch.setattr(DeepSpeedEngine, "step", functools.wraps(step)(noticed_step))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item):
    try:
        yield
    except NotImplementedError as error:
        if not NO_SPARSE_KERNEL.search(str(error)):
            raise
        pytest.skip("the simulated device has no sparse tensors")
    _fail_on_faults(item)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item: pytest.Item):
    yield
    install().fill_in_all()  # collectives whose results nobody looked at must match too
    _fail_on_faults(item)


def _fail_on_faults(item: pytest.Item) -> None:
    faults = []
    for fault in take_faults():
        files = re.findall(r"(\S+\.py):\d", fault)
        if RAN_STOCK_ENGINE in item.stash and files and all(file.startswith("deepspeed/") for file in files):
            warnings.warn(f"In stock DeepSpeed: {fault}", stacklevel=1)
        else:
            faults.append(fault)
    if faults:
        pytest.fail("\n\n".join(faults), pytrace=False)
