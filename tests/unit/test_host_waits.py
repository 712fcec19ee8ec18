"""On an accelerator the host never waits for the device in forward or backward, and at most twice in the step."""

import pytest
import torch
from deepspeed.utils import safe_get_full_grad, safe_set_full_grad
from harness import DEVICE, DTYPES, Setup, assert_close, batch, train
from torch import nn

pytestmark = [pytest.mark.ranks(1, 2), pytest.mark.skipif(DEVICE.type != "sim", reason="needs the simulated device")]
PINNED = {"device": "cpu", "pin_memory": True}


def layers():
    return nn.Sequential(*(nn.Linear(12, 12) for _ in range(6)))


def offloaded(setup):
    keys = ["offload_optimizer", "offload_param"][: 1 + (setup.stage == 3)] if setup.offload else []
    return dict.fromkeys(keys, PINNED)


@pytest.mark.parametrize(
    "setup",
    [
        *(Setup(stage, precision) for stage in range(4) for precision in ("fp32", "bf16")),
        *(Setup(stage, "fp16", offload=stage > 0) for stage in range(4)),
        Setup(1, "bf16", fp32_accumulation=True),
    ],
    ids=str,
)
def test_waits_in_a_steady_window(setup):
    import simulated

    setup = setup.but(gas=2, clip=0.01)
    engine = setup.engine(layers, zero=offloaded(setup))
    inputs = batch(0).randn(2, 12, dtype=DTYPES[setup.precision])
    for number in range(10):
        with simulated.recording() as passes:
            engine.backward(engine(inputs).float().square().mean())
        with simulated.recording() as step:
            engine.step()
        waits = [[event.where for event in log if event.kind == "host wait"] for log in (passes, step)]
        if setup.offload:  # the host steps each bucket once it has the weights, which the program may have written to
            waits[1] = [where for where in waits[1] if not where.startswith("optim/sweep.py")]
        assert number < 6 or (not waits[0] and len(waits[1]) <= 2), waits
    assert engine.global_steps == 5 and engine.skipped_steps == 0


@pytest.mark.parametrize("stage", [2, 3])
def test_safe_access_waits_for_offloaded_gradients_and_reaches_the_norm(stage):
    setup = Setup(stage, offload=True, clip=0.5)
    engine, twin = train(setup.engine(zero=offloaded(setup)), 1), setup.twin().train(1)
    engine.backward(engine(batch(1)))
    twin.backward(1)
    assert_close({"g": safe_get_full_grad(engine.module.embed.weight)}, {"g": twin.grad("embed.weight")})
    twin.model.embed.weight.grad = torch.full((11, 7), 3.0, device=DEVICE)
    safe_set_full_grad(engine.module.embed.weight, twin.model.embed.weight.grad)
    engine.step()
    twin.step()
    twin.assert_weights(engine)


@pytest.mark.parametrize("most_live", [300, 600])
def test_a_deep_look_ahead_keeps_to_max_live_parameters(most_live):
    zero = {"stage3_max_live_parameters": most_live, "stage3_prefetch_bucket_size": 10**6}
    engine, live = Setup(3, persist_below=0).engine(layers, zero=zero | {"stage3_max_reuse_distance": 10**6}), []
    gatherer, of_one_layer = engine._training.fetcher.gatherer, 12 * 13
    for layer in engine.module:
        layer.register_forward_pre_hook(lambda *unused: live.append(gatherer.live_numel))
        layer.weight.register_hook(lambda grad: live.append(gatherer.live_numel))
    for number in range(5):
        engine.backward(engine(batch(number).randn(2, 12)).sum())
        engine.step()
    assert most_live - of_one_layer < max(live) <= most_live + of_one_layer
