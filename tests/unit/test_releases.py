"""What differs between DeepSpeed's releases. `make test-deepspeed` runs this on the older ones."""

import copy
import logging
import math

import deepspeed
import pytest
import torch
from deepspeed.utils import safe_get_full_grad
from harness import EACH_STORAGE, Setup, assert_identical, batch, master_weights, rank, train, weights

from deepspeed_ext import DeepSpeedExtError
from deepspeed_ext.compat import names as compat

pytestmark = pytest.mark.ranks(2)


def test_an_untested_release_is_announced_once(monkeypatch, caplog):
    def announcements():
        compat.announce_untested_release.cache_clear()
        with caplog.at_level(logging.WARNING, "deepspeed_ext"):
            Setup(0).engine(), Setup(0).engine()
        return [message for message in caplog.messages if "`deepspeed-ext verify`" in message]

    assert deepspeed.__version__ not in compat.TESTED or not announcements()
    monkeypatch.setattr(deepspeed, "__version__", f"{deepspeed.__version__}+1a2b3c")
    assert len(announcements()) == (rank() == 0)


@pytest.mark.pairwise
@pytest.mark.parametrize("setup", [*EACH_STORAGE, Setup(3, "bf16")], ids=str)
def test_zero_gradients_and_nan_and_then_training_goes_on(setup):
    engine, twin = setup.engine(), setup.twin()
    for factor in (0.0, math.nan):
        engine.backward(engine(batch(0)) * factor)
        engine.step()
    assert engine.skipped_steps == 1 and engine.get_global_grad_norm() == math.inf
    twin.train(1).assert_weights(train(engine, 1))
    assert engine.skipped_steps == 1


@pytest.mark.parametrize("stage", [2, 3])
def test_safe_get_full_grad_after_offloading_and_clipping(stage):
    engine = Setup(stage, clip=0.01).engine(zero={"round_robin_gradients": True})
    engine.backward(engine(batch(0)))
    if stage == 2:
        engine.offload_states(pin_memory=False)
        engine.reload_states()
    engine.grads.set("gain", torch.tensor(5.0))
    expected = dict(engine.grads.items())
    if stage == 3:  # which keeps them, as they were before clipping
        engine.step()
    found = {name: safe_get_full_grad(engine.module.get_parameter(name)) for name in expected}
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("options", [{"load_module_only": True}, {"load_optimizer_states": False}], ids=str)
def test_the_weights_alone_come_from_the_tag_that_is_asked_for(options, shared_path):
    engine, fresh = train(Setup(3).engine(), 1), Setup(3).engine()
    engine.save_checkpoint(shared_path, "earlier")
    expected = weights(engine)
    train(engine, 1).save_checkpoint(shared_path, "later")
    fresh.load_checkpoint(shared_path, "earlier", **options)
    assert_identical(weights(fresh), expected)
    assert_identical(master_weights(fresh), expected)


@pytest.mark.filterwarnings("error:deepspeed_ext")
def test_a_gathered_write_to_a_weight_of_which_this_rank_has_nothing_is_not_called_lost():
    engine = train(Setup(3, persist_below=0).engine(), 1)
    with torch.no_grad(), deepspeed.zero.GatheredParameters(engine.module.gain, modifier_rank=0):
        engine.module.gain.fill_(5.0)
    assert master_weights(train(engine, 1))["gain"] > 4


def test_a_destroyed_engine_leaves_the_model_to_the_next():
    first = train(Setup(2).engine(), 1)
    first.destroy()
    assert not first.module._forward_pre_hooks and not first.module._forward_hooks
    assert copy.deepcopy(first.module)(batch(0)).isfinite()


@pytest.mark.skipif(not compat.is_before("0.19.7"), reason="DeepSpeed has removed them")
@pytest.mark.parametrize(
    ("feature", "setup", "config", "updates"),
    [
        ("sparse_gradients", Setup(0), {"sparse_gradients": True}, 2),
        ("graph_harvesting", Setup(2), {"graph_harvesting": True}, 2),
        ("MiCS", Setup(3), {"zero": {"mics_shard_size": 2}}, 0),  # gloo lacks a collective that it trains with
    ],
)
def test_features_that_deepspeed_has_since_removed_stay_on_its_path(feature, setup, config, updates):
    ours, stock = (train(setup.engine(stock=stock, deepspeed_ext={}, **config), updates) for stock in (False, True))
    assert type(ours.optimizer) is type(stock.optimizer)
    assert_identical(weights(ours), weights(stock))
    with pytest.raises(DeepSpeedExtError, match=feature):
        ours.grads.norms()
