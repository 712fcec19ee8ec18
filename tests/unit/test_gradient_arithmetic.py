"""`grads.global_norm`, `grads.dot` and `engine.grads.add`."""

import pytest
import torch
from harness import (
    EVERY_LAYOUT,
    TOLERANCE,
    Setup,
    Traffic,
    assert_ours_ran,
    batch,
    native_collectives,
    rank,
    world_size,
)

from deepspeed_ext.errors import ArgumentError, RankMismatchError, WindowError

QUICK = [Setup(0, "fp16"), Setup(2), Setup(3, "fp16")]
SETUPS = [each if each in QUICK else pytest.param(each, marks=pytest.mark.slow) for each in EVERY_LAYOUT]


def probed(engine, number, select=None, **options):
    select = select or [param for param in engine.module.parameters() if param.requires_grad]
    with engine.probe(select, **options) as probe:
        engine.backward(engine(batch(number)))
    return probe.grads


def dot(first, second, prefix=""):
    shared = [name for name, grad in first.items() if name.startswith(prefix) and name in second]
    return sum((first[name].double() * second[name]).sum().item() for name in shared)


@pytest.mark.parametrize("setup", SETUPS, ids=str)
def test_norms_and_dot_products_equal_those_of_the_wholes(setup):
    engine = setup.but(gas=2).engine()
    # With frozen weights a probe is sharded in another way than training is.
    readers = [engine.grads, probed(engine, 2), probed(engine, 3, "*"), probed(engine, 4, "blocks.*", average=False)]
    for number in range(2):  # unreduced on the first two stages, then reduced
        engine.backward(engine(batch(number)))
        wholes = [dict(grads.items()) for grads in readers]
        for grads, own in zip(readers, wholes, strict=True):
            assert grads.global_norm() == pytest.approx(dot(own, own) ** 0.5, rel=1e-5)
            for other, others in zip(readers, wholes, strict=True) if number == 0 or grads is engine.grads else ():
                assert grads.dot(other) == pytest.approx(dot(own, others), rel=1e-4, abs=1e-6)
        assert engine.grads.dot(readers[2], "blocks.1.*") == pytest.approx(dot(*wholes[::2], "blocks.1"), rel=1e-4)
        assert engine.grads.global_norm(["gain", "frozen.*"]) == pytest.approx(wholes[0]["gain"].abs().item())
        engine.step()


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("stage", [1, 3])
def test_a_dot_product_is_one_small_collective(stage):
    engine = Setup(stage).engine()
    target, everything = probed(engine, 1), probed(engine, 1, "*")
    engine.backward(engine(batch(0)))
    with native_collectives():
        with Traffic() as traffic:
            value = engine.grads.dot(target)
        assert (traffic.calls, traffic.elements) == (1, len(list(target.norms())))
        assert engine.grads.dot(everything) == pytest.approx(value, rel=1e-5)


@pytest.mark.parametrize("setup", SETUPS, ids=str)
def test_additions_reach_clipping_and_the_update(setup):
    setup = setup.but(gas=2, clip=0.3)
    engine, twin = setup.engine(), setup.twin()

    def add(number, alpha, select=None, **options):
        engine.grads.add(probed(engine, number, select, **options), alpha)
        twin.backward(number, divisor=1 / alpha)

    add(5, -0.5)  # opens the window
    engine.backward(engine(batch(0)))
    twin.backward(0)
    add(6, 2.0, "*")
    engine.step()
    engine.backward(engine(batch(1)))
    twin.backward(1)
    add(7, 0.25, average=False)
    twin.assert_grads(engine.grads.items())
    engine.step()
    twin.step()
    assert engine.get_global_grad_norm() == pytest.approx(twin.norm, rel=TOLERANCE[setup.precision])
    add(8, 1.0)  # a window with no backward pass
    engine.step()
    engine.step()
    twin.step()
    twin.assert_weights(engine)
    assert_ours_ran(engine)


def test_a_selection_is_added_in_a_step_hook_and_zero_grad_drops_an_addition():
    engine, twin = Setup(2).engine(), Setup(2).twin()
    extra = probed(engine, 1)
    engine.grads.add(extra)
    engine.zero_grad()
    engine.register_step_hook(lambda engine: engine.grads.add(extra, torch.tensor(3.0), "blocks.0.*"))
    engine.backward(engine(batch(0)))
    twin.backward(0)
    for name, grad in extra.items("blocks.0.*"):
        twin.params[name].grad += 3 * grad
    engine.step()
    twin.step()
    twin.assert_weights(engine)


def test_bad_calls_are_named_and_lose_nothing():
    engine, twin = Setup(3).engine(), Setup(3).twin()
    grads, gain, foreign = engine.grads, probed(engine, 1, "gain"), probed(Setup(0).engine(), 1)
    with pytest.raises(WindowError, match="found no gradients"):
        gain.dot(grads)
    engine.backward(engine(batch(0)))
    for call, error, message in [
        (lambda: grads.dot({}), ArgumentError, "not a dict"),
        (lambda: grads.add(foreign), ArgumentError, "another's"),
        (lambda: grads.add(grads), ArgumentError, "not the engine's own"),
        (lambda: grads.add(gain, float("nan") if rank() == world_size() - 1 else 1), ArgumentError, "finite number"),
        (lambda: grads.add(gain, rank()), RankMismatchError, "alpha=1"),
        (lambda: grads.dot(gain, "blocks.*"), ArgumentError, "both have"),
    ]:
        with pytest.raises(error, match=message):
            call()
    with engine.probe(), pytest.raises(WindowError, match="inside a probe"):
        grads.add(gain)
    twin.backward(0)
    twin.assert_grads(grads.items())
