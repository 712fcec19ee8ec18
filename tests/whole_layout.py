"""What the tests of the whole layout share."""

import pytest
import torch
from harness import assert_identical, batch, master_weights

WHOLE, FLAT = {"optimizer_layout": "whole"}, {"optimizer_layout": "flat"}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def whole_of(engine):
    return getattr(engine.optimizer, "whole", None)


def train_together(engine, twin, updates, start=0, loss_of=lambda model, data: model(data)):
    """The twin steps on the engine's gradients. Muon and SOAP would magnify the rounding of its own."""
    gas = engine.gradient_accumulation_steps()
    for number in range(start * gas, (start + updates) * gas):
        engine.backward(loss_of(engine, batch(number)))
        if engine.is_gradient_accumulation_boundary():
            for name, grad in engine.grads.items():
                twin.params[name].grad = grad.float().clone() if grad.any() else None  # or no rank has used it
            twin.optimizer.step()
            twin.optimizer.zero_grad()
        engine.step()


def assert_same_weights(engine, twin):
    assert_identical(master_weights(engine), {name: param.detach() for name, param in twin.params.items()})
    assert not any(torch.equal(twin.params[name], twin.start[name]) for name in twin.params if "up.weight" in name)
