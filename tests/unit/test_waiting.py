"""A rank that waits for others says so, and what it costs the store does not grow with a call's length."""

import time

import pytest
import torch.distributed as dist
from harness import Setup, batch, micro_step, rank, train

from deepspeed_ext.comm import presence
from deepspeed_ext.comm.store_barrier import StoreBarrier


def test_a_long_pause_before_a_read_gets_a_warning_and_no_error(monkeypatch, caplog):
    monkeypatch.setattr(presence, "WARN_AFTER", 0.3)
    engine = Setup(1, gas=2).engine()
    micro_step(engine, 0)
    dist.barrier()
    time.sleep(1.5 * (rank() == 0))
    assert engine.grads.norms()["gain"] > 0
    assert rank() != 1 or dist.get_world_size() > 2 or "has waited 0.3 s for rank 0. It waits on" in caplog.text


@pytest.mark.parametrize("stage", [0, 3])
@pytest.mark.pairwise
def test_a_rank_with_fewer_batches_is_named_in_the_log(stage, monkeypatch, caplog):
    engine = train(Setup(stage).engine(), 4)
    monkeypatch.setattr(presence, "WARN_AFTER", 0.3)
    store, key = dist.distributed_c10d._get_default_store(), f"warned at stage {stage}"
    if rank() == 0:
        monkeypatch.setattr(presence.logger, "warning", lambda text, *values: store.set(key, text % values))
    if rank() == 1:
        assert "rank 1. If they are not just slow" in (text := store.get(key).decode()) and "unequal numbers" in text
    Setup(stage).twin().train(5).assert_weights(train(engine, 1, start=4))


def test_items_passes_the_barrier_once_and_its_verdict_holds_one_answer(monkeypatch):
    engine, verdicts, await_verdict = Setup(2, bucket=20).engine(), [], StoreBarrier._await_verdict
    with engine.no_sync():
        engine.backward(engine(batch(0)))
    monkeypatch.setattr(StoreBarrier, "_await_verdict", lambda *a: verdicts.append(await_verdict(*a)) or verdicts[-1])
    assert len(dict(engine.grads.items())) == 16
    assert [verdict["others"] for verdict in verdicts] == [{}]
