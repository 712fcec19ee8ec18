"""`optimizer.state`, `state_dict` and `load_state_dict` mean what they do in one process."""

import collections
import copy
import io

import pytest
import torch
import torch.distributed as dist
from harness import (
    Net,
    Setup,
    assert_close,
    assert_identical,
    from_all_ranks,
    initialize,
    master_weights,
    other_start,
    rank,
    train,
)
from optimizers import adafactor, adamw, collection, decaying_sgd, muon, two_groups
from small_model import Experts
from whole_layout import slow, train_together

from deepspeed_ext import DeepSpeedExtError

SETUPS = [Setup(0, "bf16"), Setup(1, "bf16", fp32_accumulation=True), Setup(2), Setup(3, offload=True)]
each_way = pytest.mark.parametrize("make", [adamw, decaying_sgd, adafactor])


def together(setup, make, updates=2, model=Net):
    engine, twin = setup.engine(model, make), setup.twin(model, make)
    train_together(engine, twin, updates)
    return engine, twin


def assert_alike(engine, twin):
    assert_close(master_weights(engine), {name: param.detach() for name, param in twin.params.items()})


def assert_same_state_dict(actual, expected):
    assert actual["param_groups"] == expected["param_groups"]
    torch.testing.assert_close(actual["state"], expected["state"], check_device=False)


@pytest.mark.parametrize("setup", SETUPS, ids=str)
@each_way
@pytest.mark.pairwise
def test_the_state_can_be_read_edited_and_deleted(setup, make):
    engine, twin = together(setup, make)
    kept = []
    for optimizer, model in (engine.optimizer, engine.module), (twin.optimizer, twin.model):
        state, (first, second) = optimizer.state, model.blocks
        key = next(key for key, value in state[first.up.weight].items() if value.ndim)
        state[first.up.weight][key].mul_(0.5)
        state[first.down.weight][key][1] = 0.25
        old = state[second.up.weight][key]
        state[second.up.weight][key] = old * 2
        del state[model.embed.weight]
        popped = state.pop(second.down.weight, None)
        assert state.pop(second.down.weight, None) is None and model.embed.weight not in state
        state[first.norm.weight], state[second.norm.weight] = state[second.norm.weight], state[first.norm.weight]
        kept.append((old, popped, len(state)))
    train_together(engine, twin, 2, start=2)
    assert_alike(engine, twin)
    assert_same_state_dict(engine.optimizer.state_dict(), twin.optimizer.state_dict())
    torch.testing.assert_close(*((old.clone(), copy.deepcopy(popped), count) for old, popped, count in kept))


@pytest.mark.parametrize("reset", ["clear", "assign", "setstate"])
@pytest.mark.parametrize("make", [adamw, adafactor])
@pytest.mark.ranks(2)
def test_resetting_all_of_it(reset, make):
    engine, twin = together(Setup(2), make)
    for optimizer in engine.optimizer if reset == "setstate" else engine.basic_optimizer, twin.optimizer:
        if reset == "clear":
            optimizer.state.clear()
        elif reset == "setstate":
            optimizer.__setstate__({"state": collections.defaultdict(dict)})
        else:
            optimizer.state = collections.defaultdict(dict)
    train_together(engine, twin, 2, start=2)
    assert_alike(engine, twin)


@pytest.mark.parametrize("setup", SETUPS, ids=str)
@pytest.mark.parametrize("make", [adamw, decaying_sgd, muon])
@pytest.mark.pairwise
def test_one_rank_saves_the_state_dict_and_any_optimizer_loads_it(setup, make):
    engine, twin = together(setup, make, 7, Experts)
    if rank() == 0:
        torch.save(engine.optimizer.state_dict(), file := io.BytesIO())
    dist.barrier()
    saved = torch.load(io.BytesIO(from_all_ranks(file.getvalue() if rank() == 0 else None)[0]))
    assert_same_state_dict(saved, twin.optimizer.state_dict())

    other = Setup(3 if setup.stage < 3 else 1).engine(Experts, make)
    other.module.load_state_dict(twin.model.state_dict())
    saved["param_groups"][0]["lr"] = 0.003
    other.optimizer.load_state_dict(saved), twin.optimizer.load_state_dict(copy.deepcopy(saved))
    other.optimizer.load_state_dict(other.optimizer.state_dict())  # as accelerate does
    train_together(other, twin, 2, start=7)
    twin.assert_weights(other)


@pytest.mark.parametrize("stage", [2, slow(3)])
@pytest.mark.ranks(2)
def test_a_state_dict_in_the_optimizers_own_form_loads(stage):
    engine, twin = together(Setup(stage), lambda params: collection().Lookahead(adamw(params), k=2), 3)
    saved = [copy.deepcopy(each.optimizer.state_dict()) for each in (engine, twin)]
    train_together(engine, twin, 2, start=3)
    engine.optimizer.load_state_dict(saved[0]), twin.optimizer.load_state_dict(saved[1])
    train_together(engine, twin, 2, start=5)
    assert_alike(engine, twin)


@pytest.mark.ranks(2)
def test_a_copy_of_the_optimizer_is_a_plain_one():
    engine, twin = together(Setup(2), adamw)
    torch.save(engine.optimizer, file := io.BytesIO())
    copies = copy.deepcopy(engine.optimizer), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    train(engine, 1)
    for each in copies:
        assert type(each) is torch.optim.AdamW
        assert_same_state_dict(each.state_dict(), twin.optimizer.state_dict())


@pytest.mark.parametrize(("stage", "kind"), [(2, torch.optim.NAdam), (3, torch.optim.ASGD)])
@pytest.mark.ranks(2)
def test_the_scalars_in_a_scalar_parameters_state_reach_deepspeed_as_scalars(stage, kind, shared_path):
    def make(params):
        return kind(params, lr=0.01, foreach=True)

    engine, _ = together(Setup(stage), make)
    engine.optimizer.load_state_dict(copy.deepcopy(engine.optimizer.state_dict()))
    engine.save_checkpoint(shared_path)
    (stock := Setup(stage).engine(other_start, make, stock=True)).load_checkpoint(shared_path)
    ours, theirs = (master_weights(train(each, 1, start=2)) for each in (engine, stock))
    assert_close(*({name: end[name] for name in end if "unused" not in name} for end in (ours, theirs)))


@pytest.mark.parametrize(("stage", "make"), [(2, adamw), (3, adamw), slow(2, adafactor)])
@pytest.mark.parametrize("change", ["split", "move", "remove"])
@pytest.mark.ranks(2)
def test_groups_that_were_rearranged_resume_with_their_own_options(stage, make, change, shared_path):
    def start():
        engine = Setup(stage).engine(Net, lambda params: make(two_groups(params)))
        groups = engine.optimizer.param_groups
        if change == "split":
            engine.optimizer.add_param_group({"params": groups[0]["params"].pop()})
        elif change == "move":
            groups[1]["params"].append(groups[0]["params"].pop(0))
        else:
            del groups[0]
        return engine

    engine, resumed = start(), start()
    for number, group in enumerate(engine.optimizer.param_groups):
        group["lr"] = 0.02 + 0.01 * number
    train(engine, 1).save_checkpoint(shared_path), resumed.load_checkpoint(shared_path)
    assert resumed.get_lr() == engine.get_lr()
    assert_identical(*(master_weights(train(each, 1, start=1)) for each in (resumed, engine)))


@pytest.mark.ranks(2)
def test_what_does_not_fit_or_is_done_on_one_rank_is_named():
    engine, twin = together(Setup(2), adamw)
    wrong = copy.deepcopy(twin.optimizer.state_dict())
    wrong["state"][0]["exp_avg"] += 1
    wrong["state"][1]["exp_avg"] = torch.zeros(3)
    with pytest.raises(DeepSpeedExtError, match=r"'exp_avg' of embed.weight must have the shape \(11, 7\)"):
        engine.optimizer.load_state_dict(wrong)
    with pytest.raises(DeepSpeedExtError, match="change the optimizer's state"):
        del engine.optimizer.state[engine.module.gain if rank() else engine.module.embed.weight]
    assert_same_state_dict(engine.optimizer.state_dict(), twin.optimizer.state_dict())


@pytest.mark.parametrize("stage", [2, slow(0), slow(3)])
@pytest.mark.ranks(2)
def test_an_optimizer_brings_its_state_to_the_next_engine(stage):
    first, twin = together(Setup(1), adamw)
    with pytest.raises(DeepSpeedExtError, match="Another engine"):
        initialize(model=first.module, optimizer=first.basic_optimizer, config=Setup(stage).config())
    first.destroy()
    engine = initialize(model=first.module, optimizer=first.basic_optimizer, config=Setup(stage).config())
    train_together(engine, twin, 2, start=2)
    assert_alike(engine, twin)


@pytest.mark.parametrize(
    ("saving", "loading"),
    [(Setup(2), Setup(2)), (Setup(3), Setup(1)), slow(Setup(0, "bf16"), Setup(0, "bf16"))],
    ids=str,
)
@pytest.mark.parametrize("make", [adamw, slow(decaying_sgd)])
def test_a_checkpoint_keeps_each_parameters_own_entries(saving, loading, make, shared_path):
    engine, twin = together(saving, make, 6, Experts)
    engine.save_checkpoint(shared_path)
    resumed = train(loading.engine(Experts, make), 7)
    resumed.load_checkpoint(shared_path)
    assert_same_state_dict(resumed.optimizer.state_dict(), twin.optimizer.state_dict())
    train_together(resumed, twin, 3, start=6)
    assert_alike(resumed, twin)


@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.ranks(2)
def test_a_rank_that_has_only_padding_of_a_group_saves_what_deepspeed_loads(stage, shared_path):
    def make(params):
        params = [param for param in params if param.requires_grad]
        return torch.optim.AdamW([{"params": params[:1]}, {"params": params[1:]}], eps=0.03, weight_decay=0)

    engine, stock = train(Setup(stage).engine(Net, make), 2), Setup(stage).engine(other_start, make, stock=True)
    engine.save_checkpoint(shared_path), stock.load_checkpoint(shared_path)
    assert_close(*(master_weights(train(each, 2, start=2)) for each in (engine, stock)))


@pytest.mark.slow
@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [2, 3])
def test_quantized_state_resumes_from_ours_and_from_deepspeeds(stage, shared_path):
    import bitsandbytes

    def make(params):
        return bitsandbytes.optim.AdamW8bit(params, lr=0.01, min_8bit_size=16)

    for stock in False, True:
        engine = train(Setup(stage).engine(Net, make, stock), 2)
        engine.save_checkpoint(folder := shared_path / str(stock))
        dist.barrier()
        (resumed := Setup(stage).engine(other_start, make)).load_checkpoint(folder)
        compare = assert_close if stock else assert_identical
        compare(*(master_weights(train(each, 2, start=2)) for each in (resumed, engine)))
    with pytest.raises(DeepSpeedExtError, match="form of its own"):
        resumed.optimizer.state[resumed.module.embed.weight]["state1"].sum()
