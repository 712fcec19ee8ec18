"""`grads.set`, `gathered(writeback=True)`, gradient hooks and step hooks."""

import collections

import pytest
import torch
from harness import (
    DEVICE,
    EACH_STORAGE,
    EVERY_LAYOUT,
    STAGES,
    Setup,
    Traffic,
    assert_close,
    assert_identical,
    batch,
    from_all_ranks,
    native_collectives,
    rank,
    train,
    weights,
)

from deepspeed_ext import DeepSpeedExtError


@pytest.mark.parametrize("setup", EVERY_LAYOUT, ids=str)
@pytest.mark.pairwise
def test_set_reaches_later_backwards_clipping_the_norm_and_the_update(setup):
    setup = setup.but(gas=2, clip=0.5)
    engine, twin = setup.engine(), setup.twin()
    for number, names in enumerate([["embed.weight", "unused.bias"], ["gain", "blocks.1.down.bias"]]):
        engine.backward(engine(batch(number)))
        twin.backward(number)
        for name in names:
            shape = twin.params[name].shape
            twin.params[name].grad = torch.arange(shape.numel(), device=DEVICE).view(shape) / 64 - 0.5
            engine.grads.set(name, twin.params[name].grad.cpu().double())
        twin.assert_grads(engine.grads.items())
        engine.step()
    twin.step()
    twin.assert_weights(engine)
    assert float(engine.get_global_grad_norm()) == pytest.approx(twin.norm, rel=0.02)


@pytest.mark.parametrize("setup", EACH_STORAGE, ids=str)
def test_gathered_with_writeback(setup):
    setup = setup.but(gas=2)
    engine, twin = setup.engine(), setup.twin()

    def edit(model):
        torch.nn.utils.clip_grad_norm_(model.blocks.parameters(), 0.01)
        model.embed.weight.grad = model.embed.weight.grad * 2
        model.gain.grad = None

    for number in range(2):
        engine.backward(engine(batch(number)))
        twin.backward(number)
        with pytest.raises(KeyError), engine.grads.gathered(writeback=True):
            engine.module.embed.weight.grad.fill_(9)
            raise KeyError
        with engine.grads.gathered(writeback=True):
            edit(engine.module)
        edit(twin.model)
        engine.step()
    twin.step()
    twin.assert_weights(engine)


@pytest.mark.parametrize("setup", EVERY_LAYOUT, ids=str)
@pytest.mark.pairwise
def test_hooks_hand_out_additions_that_sum_to_the_gradient(setup):
    setup = setup.but(gas=2)
    engine, twin, own = setup.engine(), setup.twin(), setup.twin()
    seen = {kind: collections.defaultdict(int) for kind in ("local", "shard", "full")}
    in_backward = []

    def add_to(sums):
        def hook(name, grad):
            assert grad.dtype == torch.float32
            in_backward.append(torch._C._current_graph_task_id() != -1)
            sums[name] = sums[name] + grad

        return hook

    for kind, sums in seen.items():
        engine.register_grad_hook(add_to(sums), kind)
    for number in range(2):
        engine.backward(engine(batch(number)))
        twin.backward(number)
        own.backward(number, ranks=[rank()])
        if number == 0:
            engine.step()

    used = [name for name in twin.grads() if not name.startswith("unused")]
    assert all(sorted(sums) == sorted(used) for sums in seen.values()) and any(in_backward)
    for kind, reference in (("local", own), ("full", twin)):
        assert_close({n: seen[kind][n] for n in used}, {n: reference.grad(n) for n in used}, setup.precision)
    assert_close({n: seen["shard"][n] for n in used}, {n: engine.grads.shard(n).values for n in used}, setup.precision)
    engine.step()
    assert_identical(weights(engine), weights(train(setup.engine(), 1)))


@pytest.mark.parametrize("kind", ["local", "shard", "full"])
@pytest.mark.parametrize("setup", EACH_STORAGE, ids=str)
@pytest.mark.pairwise
def test_a_hook_replaces_or_edits_until_it_is_removed(setup, kind):
    setup = setup.but(gas=2, clip=0.5)
    engine, twin = setup.engine(), setup.twin()
    handles = [
        engine.register_grad_hook(lambda name, grad: grad * 3, kind, select="blocks.0.*"),
        engine.register_grad_hook(lambda name, grad: grad.zero_().sum().item() or None, kind, select="embed.weight"),
    ]
    for number in range(2):
        twin.backward(number)
    for param in twin.model.blocks[0].parameters():
        param.grad *= 3
    twin.model.embed.weight.grad = None
    twin.step()
    train(engine, 1)
    for handle in handles:
        handle.remove()
    twin.train(1, start=2).assert_weights(train(engine, 1, start=2))


@pytest.mark.parametrize("stage", [0, 2])
def test_hooks_on_the_backends_own_collectives(stage):
    engine, seen = Setup(stage).engine(), {}
    engine.register_grad_hook(seen.__setitem__, "full")
    if rank() == 0:  # one rank alone may watch its shards
        engine.register_grad_hook(lambda name, grad: None, "shard")
    with native_collectives():
        engine.backward(engine(batch(0)))
    assert_identical(seen, {name: engine.grads.full(name) for name in sorted(seen)})


def test_replicas_stay_equal_whatever_a_hook_returns():
    engine = Setup(0).engine()
    engine.register_grad_hook(lambda name, grad: grad + rank(), "full")
    first, *others = from_all_ranks({name: weight.cpu() for name, weight in weights(train(engine, 1)).items()})
    assert_identical(others, [first] * len(others))


@pytest.mark.parametrize("setup", EACH_STORAGE, ids=str)
def test_step_hook_runs_once_per_update_before_clipping(setup):
    setup = setup.but(gas=2, clip=0.05)
    engine, twin, seen = setup.engine(), setup.twin(), []

    def hook(engine):
        seen.append(dict(engine.grads.items()))
        engine.grads.set("gain", torch.tensor(2.0))

    handle = engine.register_step_hook(hook)
    train(engine, 2)
    assert len(seen) == 2
    for update in range(2):
        twin.backward(2 * update)
        twin.backward(2 * update + 1)
        twin.assert_grads(seen[update])
        twin.model.gain.grad.fill_(2)
        twin.step()
    handle.remove()
    twin.train(1, start=4).assert_weights(train(engine, 1, start=4))
    assert len(seen) == 2


@pytest.mark.parametrize("stage", STAGES)
def test_wrong_hooks_are_named(stage):
    setup = Setup(stage)
    engine = setup.engine()
    with pytest.raises(DeepSpeedExtError, match="kind must be one of"):
        engine.register_grad_hook(print, "whole")
    with pytest.raises(DeepSpeedExtError, match="must be callable"):
        engine.register_step_hook(None)
    with pytest.raises(DeepSpeedExtError, match="matches no parameter"):
        engine.register_grad_hook(print, select="*.qproj.*")
    for hook, message in [
        (lambda name, grad: torch.ones(2), r"must return None or shape \(11, 7\)"),
        (lambda name, grad: engine.grads.norms(), "cannot be called during backward"),
    ]:
        with engine.register_grad_hook(hook, select="embed.weight"), pytest.raises(DeepSpeedExtError, match=message):
            engine.backward(engine(batch(0)))
        engine.grads.discard()
    setup.twin().train(1).assert_weights(train(engine, 1))


@pytest.mark.parametrize("stage", STAGES)
def test_unused_features_cost_no_traffic(stage):
    def traffic_of(engine):
        train(engine, 2)
        with Traffic() as traffic:
            train(engine, 1)
        return traffic.calls, traffic.elements

    engine = Setup(stage).engine()
    engine.register_grad_hook(print).remove()
    engine.register_step_hook(print).remove()
    assert traffic_of(engine) == traffic_of(Setup(stage).engine())
