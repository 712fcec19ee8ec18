"""Runs the docs' examples as a reader would: each page's in order, after the program in docs/getting-started.md."""

import json

import pytest
import torch
from documents import PAGES, ROOT, blocks
from harness import DEVICE, is_whole

import deepspeed_ext
from deepspeed_ext.training.adapter import live_engines

pytestmark = [pytest.mark.slow, pytest.mark.ranks(2)]

START = ROOT / "docs" / "getting-started.md"
FOR_FRAMEWORKS = {"README.md", "frameworks.md"}  # test_accelerate.py runs the first; the other has parts of a script
WITH_CODE = [page for page in PAGES if blocks(page, "python") and page != START and page.name not in FOR_FRAMEWORKS]
CONFIGS = [block for page in PAGES if page.name not in FOR_FRAMEWORKS for block in blocks(page, "json")]


def run(page, names):
    for block in blocks(page, "python"):
        if DEVICE.type == "sim" or "import simulated" not in block.code:
            exec(compile("\n" * block.line + block.code, page, "exec"), names)  # tracebacks show the page's own lines


@pytest.fixture
def names(shared_path, monkeypatch):
    """What the program has defined when it ends."""
    monkeypatch.chdir(shared_path)
    earlier, names = list(live_engines()), {"__name__": "__main__"}
    run(START, names)
    yield names
    deepspeed_ext.unpatch()
    for adapter in reversed([adapter for adapter in live_engines() if adapter not in earlier]):
        adapter.engine.destroy()


def assert_trains(engine, batch):
    updates, before = engine.global_steps, deepspeed_ext.full_param(engine.module.lm_head.weight).detach().clone()
    for _ in range(engine.gradient_accumulation_steps()):
        engine.backward(engine(**batch).loss)
        assert engine.grads.global_norm() > 0
        engine.step()
    assert engine.global_steps == updates + 1
    assert not torch.equal(deepspeed_ext.full_param(engine.module.lm_head.weight), before)


def test_the_program_learns_with_partitioned_weights(names):
    assert names["engine"].global_steps == 5 and names["loss"] < 3.9  # chance is log(64) = 4.16
    assert not is_whole(names["model"].lm_head.weight)


@pytest.mark.parametrize("page", WITH_CODE, ids=lambda page: page.stem)
def test_examples_run_and_training_goes_on(page, names):
    run(page, names)
    assert_trains(names["engine"], names["batch"])


@pytest.mark.parametrize("block", CONFIGS, ids=lambda block: f"{block.page.stem}:{block.line}")
def test_configs_train(block, names, shared_path):
    config = names["config"] | json.loads(block.code)
    for offload in config["zero_optimization"].values():
        if isinstance(offload, dict) and "nvme_path" in offload:
            offload["nvme_path"] = str(shared_path)
    names["engine"].destroy()
    model = names["make_model"]()
    engine, *_ = deepspeed_ext.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
    assert_trains(engine, names["batch"])
