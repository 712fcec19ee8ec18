"""What the engine says that it holds, against the sizes that ZeRO promises and against the device's allocator."""

import gc

import pytest
import torch
from harness import DEVICE, STAGES, Setup, batch, world_size
from torch import nn

from deepspeed_ext.training.memory import expected_bytes, held_bytes, remedies

WIDTH, LAYERS = 96, 6
NUMEL = LAYERS * WIDTH * WIDTH


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "setup",
    [*(Setup(stage, "bf16") for stage in STAGES), *(Setup(stage, "bf16", offload=True) for stage in (2, 3))],
    ids=str,
)
def test_each_kind_has_its_size(setup):
    gc.collect()
    before = torch.accelerator.memory_allocated() if DEVICE.type != "cpu" else 0
    engine = setup.engine(
        lambda: nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS))), torch.optim.AdamW
    )
    parts = engine._training.stage, engine._training.window
    expected = expected_bytes(*parts)
    for number in range(2):
        engine.step() if number else None
        engine.backward(engine(batch(number).randn(1, WIDTH, dtype=torch.bfloat16)).sum())
    held = held_bytes(*parts)

    def share(from_stage):
        return NUMEL / (world_size() if setup.stage >= from_stage else 1)

    place = "host" if setup.offload and DEVICE.type != "cpu" else "device"
    for figures in (held, expected):
        assert figures[place]["optimizer"] == pytest.approx(12 * share(1), rel=0.05)
        assert figures[place if setup.stage == 3 else "device"]["weights"] == pytest.approx(2 * share(3), rel=0.02)
        assert figures[place]["gradients"] >= 2 * share(1)
        assert setup.offload or figures[place]["gradients"] == pytest.approx(2 * share(1), rel=0.02)
    if DEVICE.type != "cpu":
        allocated = torch.accelerator.memory_allocated() - before
        assert sum(held["device"].values()) == pytest.approx(allocated, abs=NUMEL / 20)
    assert ('"stage": 3' in remedies(setup.stage, held)["weights"]) == (setup.stage < 3)
