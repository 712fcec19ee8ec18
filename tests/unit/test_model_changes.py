"""The program changes the model after `initialize`: that takes effect as in PyTorch, or is named."""

import copy

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed.ops.adam import FusedAdam
from harness import (
    EACH_STORAGE,
    STAGES,
    Net,
    Setup,
    assert_identical,
    batch,
    initialize,
    master_weights,
    micro_step,
    rank,
    seeded,
    sgd,
    train,
    weights,
)
from language_models import llama, tokens
from optimizers import adamw, decaying_sgd
from small_model import Small, plain
from torch import nn

from deepspeed_ext import DeepSpeedExtError
from deepspeed_ext.comm.rank_sync import RankSync

pytestmark = pytest.mark.filterwarnings("error:deepspeed_ext")
WITH_MASTERS = [*EACH_STORAGE[1:], Setup(0, "bf16"), Setup(3, "bf16", persist_below=10**6)]


def writing(engine):
    return deepspeed.zero.GatheredParameters(list(engine.module.parameters()), modifier_rank=0)


@pytest.mark.parametrize("setup", [Setup(0), *WITH_MASTERS], ids=str)
@pytest.mark.pairwise
def test_a_frozen_layer_stays_and_trains_again_when_unfrozen(setup):
    setup = setup.but(gas=2)
    engine, twin = setup.engine(make_optimizer=decaying_sgd), setup.twin(make_optimizer=decaying_sgd)
    for update, trains in enumerate([False, True, False, False, True]):
        for model in (engine.module, twin.model):
            model.blocks[0].requires_grad_(trains)
        train(engine, 1, start=2 * update), twin.train(1, start=2 * update)
    twin.assert_weights(engine)

    engine = train(setup.engine(make_optimizer=adamw), 1)
    engine.module.blocks[0].requires_grad_(False)
    before, after = weights(engine), weights(train(engine, 2))
    still = {name for name in before if torch.equal(before[name], after[name])}
    assert {name for name in still if "blocks" in name} == {name for name in before if "blocks.0" in name}


@pytest.mark.parametrize("kind", ["whole", "fused"])
@pytest.mark.ranks(2)
@pytest.mark.slow
def test_freezing_and_writing_with_the_whole_layout_and_with_fused_adam(kind):
    if kind == "whole":
        engine = Setup(2, "bf16").engine(make_optimizer=adamw, ext={"optimizer_layout": "whole"})
    else:
        engine = Setup(0, "bf16").engine(make_optimizer=lambda params: FusedAdam(params, lr=0.01, weight_decay=0.5))
    train(engine, 1).module.blocks[0].requires_grad_(False)
    nn.init.constant_(engine.module.blocks[0].up.weight, 0.25)
    before, after = weights(engine), weights(train(engine, 2))
    assert {name for name in before if "blocks" in name and torch.equal(before[name], after[name])} == {
        name for name in before if "blocks.0" in name
    }
    assert after["blocks.0.up.weight"].eq(0.25).all()


@pytest.mark.parametrize("setup", [Setup(0, "bf16"), Setup(2), Setup(3), Setup(3, "fp16", offload=True)], ids=str)
@pytest.mark.ranks(2)
def test_a_steady_run_compares_no_notes(setup, monkeypatch):
    engine = setup.engine()
    engine.module.blocks[0].requires_grad_(False)
    train(engine, 1)
    monkeypatch.setattr(RankSync, "collect", pytest.fail)
    assert train(engine, 2).global_steps == 3


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.ranks(2)
@pytest.mark.slow
def test_a_checkpoint_loads_whatever_has_been_frozen_since(stage, shared_path):
    engine = train(Setup(stage).engine(), 1)
    engine.module.blocks[0].requires_grad_(False)
    engine.save_checkpoint(shared_path)
    engine.module.blocks[0].requires_grad_(True), engine.module.blocks[1].requires_grad_(False)
    train(engine, 1).load_checkpoint(shared_path)
    assert not engine.module.blocks[1].up.weight.requires_grad
    Setup(stage).twin().train(1).assert_weights(engine)


@pytest.mark.parametrize("stage", [1, 2])
def test_a_layer_that_got_a_gradient_anywhere_in_the_window_is_updated(stage):
    setup = Setup(stage, gas=2)
    engine, twin = setup.engine(), setup.twin()
    engine.module.blocks[1].requires_grad_(rank() == 0)
    for number in range(2):
        for other in range(dist.get_world_size()):
            twin.model.blocks[1].requires_grad_(other == 0)
            twin.backward(number, ranks=[other], divisor=2 * dist.get_world_size())
        micro_step(engine, number)
        for model in (engine.module, twin.model):
            model.blocks[0].requires_grad_(False)
    twin.step()
    twin.assert_weights(engine)


@pytest.mark.parametrize("setup", [Setup(0), *WITH_MASTERS], ids=str)
@pytest.mark.pairwise
def test_writes_to_weights_hold(setup):
    setup = setup.but(gas=2)
    engine, twin = train(setup.engine(), 1), setup.twin().train(1)
    state = {name: value.mul(64).round() / 128 for name, value in seeded(Net).state_dict().items()}
    with writing(engine):
        engine.module.load_state_dict(state)
    twin.model.load_state_dict(state)
    for number in (2, 3):
        engine.backward(engine(batch(number)))
        twin.backward(number)
        with torch.no_grad():
            engine.module.gain.fill_(number / 4), twin.model.gain.fill_(number / 4)  # whole on every stage
        engine.step()
    twin.step()
    twin.assert_weights(engine)


@pytest.mark.parametrize(
    "setup", [Setup(0, "bf16"), Setup(1, "bf16", fp32_accumulation=True), Setup(2, "bf16")], ids=str
)
@pytest.mark.ranks(2)
@pytest.mark.slow
def test_new_data_holds_and_a_write_that_is_taken_back_costs_no_precision(setup):
    engine, untouched = train(setup.engine(), 2), train(setup.engine(), 2)
    if rank() == 0:  # as to evaluate an average of the weights
        state = copy.deepcopy(engine.module.state_dict())
        engine.module.load_state_dict(seeded(Net).state_dict())
        engine.module.load_state_dict(state)
    assert_identical(master_weights(train(engine, 1)), master_weights(train(untouched, 1)))
    engine.module.gain.data = torch.full_like(engine.module.gain, 0.25)
    with torch.no_grad():
        untouched.module.gain.fill_(0.25)
    assert_identical(weights(train(engine, 2)), weights(train(untouched, 2)))


@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.ranks(2)
@pytest.mark.slow
def test_a_write_reaches_a_checkpoint(stage, shared_path):
    engine, resumed = train(Setup(stage).engine(), 1), Setup(stage).engine()
    with torch.no_grad():
        engine.module.gain.fill_(0.25)
    engine.save_checkpoint(shared_path)
    resumed.load_checkpoint(shared_path)
    assert master_weights(resumed)["gain"] == weights(resumed)["gain"] == 0.25


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.ranks(2)
def test_a_write_on_one_rank_is_named_on_all(stage):
    engine = train(Setup(stage).engine(), 1)
    with torch.no_grad():
        engine.module.gain.fill_(0.25) if rank() == 1 else None
    with pytest.raises(DeepSpeedExtError, match="gain was written on rank 1 only"):
        micro_step(engine, 1)
    engine.grads.discard()
    with torch.no_grad():
        engine.module.gain.fill_(0.25)
    assert weights(train(engine, 1))["gain"].item() == pytest.approx(0.25, abs=0.1)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.ranks(2)
@pytest.mark.slow
def test_unfreezing_what_no_optimizer_holds_or_no_pass_uses_is_allowed(stage):
    def make_model():
        model = Net()
        model.unused.requires_grad_(False)
        return model

    def make_optimizer(params):
        return sgd([param for param in params if getattr(param, "ds_shape", param.shape) not in ((7, 7), (7,))])

    engine, twin = Setup(stage).engine(make_model, make_optimizer), Setup(stage).twin(make_model, make_optimizer)
    for model in (engine.module, twin.model):
        model.requires_grad_(True)
    twin.train(2).assert_weights(train(engine, 2))


@pytest.mark.parametrize("setup", [Setup(0), Setup(0, "bf16"), Setup(2), Setup(3)], ids=str)
@pytest.mark.ranks(2)
@pytest.mark.slow
def test_resizing_the_embeddings(setup):
    def one_update(engine):
        engine.backward(engine(input_ids=tokens(batch(0)), labels=tokens(batch(0))).loss)
        engine.step()

    engine = setup.engine(lambda: llama(tie_word_embeddings=True))
    model = engine.module
    with writing(engine) if setup.stage == 3 else torch.no_grad():
        seeded(lambda: model.resize_token_embeddings(40, mean_resizing=False))
    with pytest.raises(DeepSpeedExtError, match=r"embed_tokens\.weight.*engine\.destroy\(\)"):
        one_update(engine)
    if setup.stage == 3:
        return
    engine.destroy()
    engine = initialize(model=model, optimizer=sgd(model.parameters()), config=setup.config())
    before = weights(engine)["model.embed_tokens.weight"]
    one_update(engine)
    assert (weights(engine)["model.embed_tokens.weight"] != before)[32:].any(dim=1).tolist() == [True] * 8


@pytest.mark.parametrize("setup", [*(Setup(stage, gas=3) for stage in STAGES), Setup(2, "fp16", 3, True)], ids=str)
@pytest.mark.ranks(2)
def test_rolling_back_and_saving_in_mid_window(setup, shared_path):
    engine = train(setup.engine(), 1)
    engine.save_checkpoint(shared_path, "whole")
    train(engine, 1, start=80)
    micro_step(engine, 90)
    with pytest.warns(UserWarning, match="in the middle of an accumulation window"):
        engine.save_checkpoint(shared_path, "part")
    engine.backward(engine(batch(91)))
    assert engine.load_checkpoint(shared_path / "none") == (None, None) and engine.grads.norms()
    engine.load_checkpoint(shared_path, "whole")
    setup.twin().train(2).assert_weights(train(engine, 1, start=3))


def with_a_second_optimizer(setup):
    engine = setup.engine(Small, lambda params: sgd(list(params)[:3]))
    return engine, sgd(engine.module.second.parameters())


@pytest.mark.parametrize("setup", [Setup(0, "fp16"), *(Setup(stage) for stage in STAGES)], ids=str)
@pytest.mark.parametrize("is_first", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.ranks(2)
def test_a_second_optimizer_is_right_or_named(setup, is_first):
    (engine, second), twin = with_a_second_optimizer(setup), setup.twin(Small)
    engine.backward(plain(engine, batch(0)))
    if not is_first:
        engine.step()
    if setup == Setup(0) and is_first:
        second.step(), engine.step()
        twin.backward(0, loss_of=plain), twin.step()
        twin.assert_weights(engine)
    else:
        with pytest.raises(DeepSpeedExtError, match=r"second\.weight.*parameter group"):
            second.step()


@pytest.mark.ranks(2)
def test_a_second_optimizer_may_use_gradients_that_the_program_has_reduced():
    (engine, second), twin = with_a_second_optimizer(Setup(2)), Setup(2).twin(Small)
    for number in range(2):
        engine.backward(plain(engine, batch(number)))
        for param in engine.module.second.parameters():
            dist.all_reduce(param.grad.div_(2))
        second.step(), second.zero_grad(), engine.step()
        twin.backward(number, loss_of=plain), twin.step()
    twin.assert_weights(engine)


@pytest.mark.parametrize("setup", [Setup(0), Setup(0, "bf16"), Setup(1), Setup(3)], ids=str)
@pytest.mark.ranks(2)
def test_one_optimizer_in_two_engines_is_right_or_named(setup):
    both = seeded(lambda: nn.ModuleList([Small(), Small()]))
    optimizer, twin = sgd(both.parameters()), setup.twin(lambda: nn.ModuleList([Small(), Small()]))
    if setup != Setup(0):
        with pytest.raises(DeepSpeedExtError, match="optimizer of its own"):
            for model in both:
                initialize(model=model, optimizer=optimizer, config=setup.config())
        return
    first, second = (initialize(model=model, optimizer=optimizer, config=setup.config()) for model in both)
    first.backward(plain(first, batch(9)))
    optimizer.zero_grad()
    first.backward(plain(lambda x: second(first(x)), batch(0)))
    first.step(), second.step()
    twin.backward(0, loss_of=lambda model, data: plain(nn.Sequential(*model), data)), twin.step()
    torch.testing.assert_close(both.state_dict(), twin.model.state_dict())
    first.backward(plain(first, batch(1)))
    with second.no_sync():
        second.backward(plain(second, batch(1)))
    with pytest.raises(DeepSpeedExtError, match="optimizer of its own"):
        first.step()


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
@pytest.mark.ranks(2)
def test_an_empty_partitioned_weight_reads_as_an_empty_tensor():
    engine = Setup(3).engine(lambda: nn.Sequential(nn.Linear(3, 0), nn.Linear(0, 3)))
    assert deepspeed.utils.safe_get_full_fp32_param(engine.module[0].weight).shape == (0, 3)
