"""`pytest -p simulated`: the tests run on the device, and each fails on any fault that the device finds."""

import inspect
import os
import re

import pytest

from . import install, take_faults
from .in_torch import BARRIER_WARNING

SINGLES_OUT_A_RANK = re.compile(r"(\brank|\brank\(\)) [=!]= |\bif (not )?rank\(\)")
# What the error says, and why the device cannot run such a test.
UNSUPPORTED = {
    "SparsePrivateUse1": "the simulated device has no sparse tensors",
    "Sparsesim": "the simulated device has no sparse tensors",
}


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests() -> None:
    install()


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("filterwarnings", f"ignore:{BARRIER_WARNING}")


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


def pytest_report_header() -> str:
    return "device: simulated"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        yield
    except Exception as error:
        if reason := next((reason for text, reason in UNSUPPORTED.items() if text in str(error)), None):
            take_faults()
            pytest.skip(reason)
        raise
    _fail_on_faults()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown():
    yield
    install().fill_in_all()  # collectives whose results nobody looked at must match too
    _fail_on_faults()


def _fail_on_faults() -> None:
    if faults := take_faults():
        pytest.fail("\n\n".join(faults), pytrace=False)
