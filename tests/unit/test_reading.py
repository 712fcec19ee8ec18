"""`engine.grads` has one meaning on every stage, precision and offload setting."""

import functools

import pytest
import torch
from deepspeed.utils import safe_get_full_grad
from harness import (
    EACH_STORAGE,
    EVERY_LAYOUT,
    STAGES,
    TOLERANCE,
    Net,
    Setup,
    Traffic,
    assert_close,
    assert_identical,
    assert_ours_ran,
    batch,
    from_all_ranks,
    is_whole,
    micro_step,
    native_collectives,
    rank,
    train,
    weights,
    world_size,
)

from deepspeed_ext import DeepSpeedExtError


def check_every_read(engine, twin):
    grads, expected, precision = engine.grads, twin.grads(), twin.setup.precision
    wholes = dict(grads.items())
    twin.assert_grads(wholes)
    assert_identical(grads.full("gain"), wholes["gain"])
    assert_close({"w": grads.full(engine.module.blocks[0].up.weight)}, {"w": wholes["blocks.0.up.weight"]})

    shards = {name: grads.shard(name) for name in expected}
    assert_close(
        {name: values for name, (values, _) in shards.items()},
        {name: wholes[name].flatten()[offset : offset + len(values)] for name, (values, offset) in shards.items()},
    )
    spans = from_all_ranks({name: range(offset, offset + len(values)) for name, (values, offset) in shards.items()})
    for name, grad in expected.items():
        assert sorted(i for of_rank in spans for i in of_rank[name]) == list(range(grad.numel()))

    norms, stats = grads.norms(), grads.stats()
    assert norms == pytest.approx({name: grad.norm().item() for name, grad in wholes.items()}, rel=1e-5)
    for name, grad in wholes.items():
        described = (grad.norm(), grad.abs().max(), grad.mean(), (grad == 0).float().mean(), 0)
        assert stats[name] == pytest.approx([float(x) for x in described], rel=1e-5, abs=1e-7), name
    assert norms["embed.weight"] == pytest.approx(expected["embed.weight"].norm().item(), rel=TOLERANCE[precision])


def check_training_with_reads(setup, engine, twin):
    for number in range(2 * setup.gas):
        engine.backward(engine(batch(number)))
        twin.backward(number)
        check_every_read(engine, twin)
        engine.step()
        if (number + 1) % setup.gas == 0:
            twin.step()
    twin.assert_weights(engine)
    assert_ours_ran(engine)


@pytest.mark.parametrize("setup", EVERY_LAYOUT, ids=str)
@pytest.mark.pairwise
def test_mid_window_and_at_the_boundary(setup):
    setup = setup.but(gas=2, clip=0.5)
    check_training_with_reads(setup, setup.engine(), setup.twin())


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.ranks(2)
def test_with_activation_checkpointing(stage, reentrant):
    setup, model = Setup(stage, gas=2), functools.partial(Net, reentrant)
    check_training_with_reads(setup, setup.engine(model), setup.twin(model))


@pytest.mark.parametrize("setup", [Setup(3, gas=2), Setup(3, "bf16", offload=True)], ids=str)
def test_under_zero_init(setup):
    check_training_with_reads(setup, setup.engine(zero_init=True), setup.twin())


@pytest.mark.parametrize("stage", STAGES)
def test_on_the_backends_own_collectives(stage):
    setup = Setup(stage, gas=2, clip=0.5)
    with native_collectives():
        check_training_with_reads(setup, setup.engine(), setup.twin())


@pytest.mark.parametrize("stage", STAGES)
def test_on_the_torch_kernels(stage):
    setup = Setup(stage, "bf16", gas=2)
    on_torch = train(setup.engine(ext={"kernels": "torch"}), 2)
    assert not on_torch._training.window.reducer.kernels.native
    assert_identical(weights(on_torch), weights(train(setup.engine(), 2)))


@pytest.mark.parametrize("stage", STAGES)
def test_with_unmanaged_accumulation(stage):
    setup = Setup(stage, gas=3)
    engine, twin = setup.engine(managed_gradient_accumulation=False), setup.twin()
    for numbers in ([0, 1], [2, 3, 4, 5]):
        for number in numbers:
            engine.backward(engine(batch(number)))
            twin.backward(number)
            twin.assert_grads(engine.grads.items())
        engine.step()
        twin.step()
    twin.assert_weights(engine)


@pytest.mark.parametrize("setup", [*EACH_STORAGE, Setup(3, "bf16", sync="step")], ids=str)
def test_reading_never_changes_training(setup):
    setup = setup.but(gas=3, clip=0.5)
    engine = setup.engine()
    for number in range(6):
        engine.backward(engine(batch(number)))
        for _, grad in engine.grads.items():
            grad.fill_(9)
        engine.grads.shard("embed.weight").values.fill_(9)
        engine.grads.stats()
        with engine.grads.gathered():
            engine.module.embed.weight.grad.fill_(9)
        engine.step()
    assert_identical(weights(engine), weights(train(setup.engine(), 2)))


@pytest.mark.parametrize("stage", STAGES)
def test_frozen_unused_tied_and_one_destination(stage):
    engine = Setup(stage).engine()
    engine.backward(engine(batch(0)))
    grads, last = engine.grads, world_size() - 1
    assert grads.full("frozen.weight") is None and grads.shard("frozen.weight") is None
    assert grads.norms("frozen.*") == {"frozen.weight": None, "frozen.bias": None}
    assert_identical(grads.full("unused.weight").cpu(), torch.zeros(5, 3))
    whole = grads.full("embed.weight")
    assert_identical(grads.full("head.weight"), whole)
    assert_identical(grads.full("embed.weight", dst=last), whole if rank() == last else None)


def test_select():
    engine = Setup(3).engine()
    engine.backward(engine(batch(0)))
    model, norms = engine.module, engine.grads.norms
    assert list(norms("blocks.*.up.bias")) == ["blocks.0.up.bias", "blocks.1.up.bias"]
    assert list(norms(model.blocks[1].down)) == ["blocks.1.down.weight", "blocks.1.down.bias"]
    assert list(norms([model.gain, "gain", ["unused.b*"], model.head])) == ["gain", "embed.weight", "unused.bias"]
    assert list(norms("head.weight")) == ["head.weight"]
    assert not any(name.startswith("frozen") for name in norms())
    with pytest.raises(DeepSpeedExtError, match=r"Did you mean '[\w.]*down.weight' or '[\w.]*down.weight'\?"):
        norms("*.down.lora.weight")
    with pytest.raises(DeepSpeedExtError, match=r"items\(\) takes a glob"):
        engine.grads.full("*.up.bias")


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", STAGES)
def test_collective_counts(stage):
    engine = Setup(stage).engine()
    engine.backward(engine(batch(0)))
    with Traffic() as traffic:
        if rank() == 0:
            engine.grads.shard("embed.weight")
    assert traffic.calls == 0
    with native_collectives(), Traffic() as traffic:
        engine.grads.norms()
        engine.grads.stats()
    assert traffic.calls == 2


@pytest.mark.parametrize("setup", EACH_STORAGE, ids=str)
@pytest.mark.pairwise
def test_gathered_lets_existing_code_run(setup):
    setup = setup.but(gas=2)
    engine, twin = setup.engine(), setup.twin()
    for number in range(2):
        engine.backward(engine(batch(number)))
        twin.backward(number)
        with engine.grads.gathered():
            trainable = {name: param for name, param in engine.module.named_parameters() if param.requires_grad}
            twin.assert_grads({name: param.grad for name, param in trainable.items()})
            assert all(param.shape == twin.params[name].shape for name, param in trainable.items())
        assert setup.stage < 3 or not is_whole(engine.module.embed.weight)
        engine.step()


WRONG_CALLS = {
    "Did you mean 'blocks.0.up.weight'": lambda grads: grads.full("blocks.0.up.wieght"),
    "matches no parameter.*blocks.0.down": lambda grads: grads.norms("down"),
    "matches no parameter: the list": lambda grads: grads.items([]),
    "not a parameter of this engine": lambda grads: grads.shard(torch.nn.Parameter(torch.ones(1))),
    "not a int": lambda grads: grads.stats(3),
    "dst must be a rank": lambda grads: grads.full("gain", dst=99),
    r"must have shape \(11, 7\), not \(7, 11\)": lambda grads: grads.set("embed.weight", torch.ones(7, 11)),
    "must be a tensor": lambda grads: grads.set("gain", 1.0),
    "is frozen": lambda grads: grads.set("frozen.bias", torch.ones(7)),
}


@pytest.mark.parametrize("stage", STAGES)
def test_wrong_name_shape_or_moment_raises_and_training_goes_on(stage):
    setup = Setup(stage)
    engine = setup.engine()
    for number in range(2):
        for read in (engine.grads.norms, engine.grads.items, lambda: engine.grads.shard("gain")):
            with pytest.raises(DeepSpeedExtError, match="register_step_hook"):
                read()
        engine.backward(engine(batch(number)))
        for message, call in WRONG_CALLS.items():
            with pytest.raises(DeepSpeedExtError, match=message):
                call(engine.grads)
        with engine.grads.gathered(), pytest.raises(DeepSpeedExtError, match="gathered"):
            engine.step()
        engine.step()
    setup.twin().train(2).assert_weights(engine)


def test_no_read_sees_the_clipped_gradients_inside_the_optimizers_step():
    engine, refusals = Setup(0, clip=0.01).engine(), []  # elsewhere its hooks run outside the step

    def read(*arguments):
        try:
            engine.grads.norms()
        except DeepSpeedExtError as refusal:
            refusals.append(str(refusal))

    engine.basic_optimizer.register_step_pre_hook(read)
    assert train(engine, 1).global_steps == len(refusals) == 1
    assert "during the optimizer's step" in refusals[0]


def test_items_never_yields_a_stale_gradient():
    engine = Setup(2).engine()
    engine.backward(engine(batch(0)))
    with pytest.raises(DeepSpeedExtError, match="register_step_hook"):
        for _ in engine.grads.items():
            engine.step() if engine.global_steps == 0 else None


@pytest.mark.parametrize("stage", [1, 3])
def test_a_parameter_outside_the_optimizer_is_named(stage):
    engine = Setup(stage).engine(make_optimizer=lambda params: torch.optim.SGD(list(params)[1:], lr=0.1))
    engine.backward(engine(batch(0)))
    assert "gain" not in engine.grads.norms()
    with pytest.raises(DeepSpeedExtError, match="gain requires a gradient, but the optimizer was not given it"):
        engine.grads.full("gain")


@pytest.mark.parametrize(
    "setup", [*(Setup(stage) for stage in STAGES), Setup(2, offload=True), Setup(3, offload=True)], ids=str
)
@pytest.mark.pairwise
def test_safe_get_full_grad_agrees(setup):
    engine = setup.engine()
    engine.backward(engine(batch(0)))
    for name, grad in engine.grads.items():
        found = safe_get_full_grad(engine.module.get_parameter(name))
        assert_identical(found, None if "unused" in name and not setup.stage else grad)


@pytest.mark.parametrize("stage", STAGES)
def test_evaluation_and_reads_in_inference_mode(stage):
    setup = Setup(stage, gas=2, sync="step")
    engine = setup.engine()
    for number in range(4):
        with torch.inference_mode():
            engine(batch(9))
            if number % 2:
                assert max(engine.grads.norms().values()) > 0
        micro_step(engine, number)
    setup.twin().train(2).assert_weights(engine)
