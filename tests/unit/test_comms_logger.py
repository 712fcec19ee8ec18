"""DeepSpeed's `comms_logger` sees our collectives."""

import time

import deepspeed.comm
import optimizers
import pytest
from deepspeed.comm.comm import comms_logger
from harness import Setup, assert_identical, assert_ours_ran, batch, native_collectives, rank, train, weights

from deepspeed_ext.comm import group

pytestmark = pytest.mark.ranks(2)
slow = pytest.mark.slow
ON = {"enabled": True}


@pytest.fixture(autouse=True)
def fresh_logger():
    before = dict(vars(comms_logger))
    comms_logger.comms_dict = {}
    yield
    vars(comms_logger).update({key: value for key, value in before.items() if key != "log_all"})


def logged(setup, logger=ON, **arguments):
    engine = setup.engine(comms_logger=logger, **arguments)
    comms_logger.reset_data()
    return engine


def bytes_by_op():
    summary = deepspeed.comm.log_summary(return_dict=True)["summary"]
    sizes = {op: sum(size * record["count"] for size, record in records.items()) for op, records in summary.items()}
    return {op: size for op, size in sizes.items() if size}


@pytest.mark.parametrize("stage", [pytest.param(0, marks=slow), 2, 3])
def test_the_sizes_are_those_of_the_gradients_and_weights(stage):
    engine = logged(Setup(stage, persist_below=0), zero={"stage3_max_reuse_distance": 0})
    used = [each for each in engine._training.window.layouts if not each.name.startswith(("unused", "frozen"))]
    size = 4 * sum(layout.numel if stage == 2 else 2 * layout.chunk for layout in used)
    loss = engine(batch(0))
    if stage == 3:  # this rank's half of each weight, and of the tied one twice
        halves = sum(p.ds_tensor.nbytes for name, p in engine.module.named_parameters() if "unused" not in name)
        assert bytes_by_op() == {"all_gather_into_tensor": halves + engine.module.head.weight.ds_tensor.nbytes}
    with native_collectives():
        engine.backward(loss)
    assert sum(size for op, size in bytes_by_op().items() if "reduce" in op) == size
    assert_ours_ran(engine)


@pytest.mark.parametrize("setup", [Setup(3, gas=2), pytest.param(Setup(1, offload=True), marks=slow)], ids=str)
def test_training_is_the_same_and_pays_nothing_while_the_logger_is_off(setup, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(group, "Message", None)
        expected = weights(train(setup.engine(), 4))
    assert not comms_logger.comms_dict
    assert_identical(weights(train(logged(setup), 4)), expected)
    assert bytes_by_op()


def test_the_latency_includes_the_wait_for_a_late_rank():
    engine = logged(Setup(2))
    began = time.perf_counter()
    time.sleep(0.2 * rank())
    engine._training.comm.group.total(next(engine.parameters()).detach())
    elapsed = 1000 * (time.perf_counter() - began)
    ((_, (latency,), *_),) = (record for by_size in comms_logger.comms_dict.values() for record in by_size.values())
    assert 0 < latency <= elapsed and (rank() or latency > elapsed / 2)


def test_prof_ops_debug_and_verbose(monkeypatch):
    lines = []
    monkeypatch.setattr("deepspeed.utils.comms_logging.log_dist", lambda line, ranks: lines.append(line))
    settings = {"prof_all": False, "prof_ops": ["reduce_scatter_tensor"], "debug": True, "verbose": True}
    engine = train(logged(Setup(3), ON | settings), 1)
    name = "reduce_scatter_tensor | [Caller Func: deepspeed_ext.reduction.in_flight._start]"
    assert list(comms_logger.comms_dict) == [name]
    assert len(lines) == engine._training.window.reducer.buckets_reduced and all(name in line for line in lines)
    deepspeed.comm.configure(enabled=False)
    train(engine, 1)
    assert comms_logger.get_total_operations() == len(lines)


def test_the_search_for_stragglers_ends_though_the_ranks_have_different_records():
    engine = train(logged(Setup(2), make_optimizer=optimizers.muon), 1)  # its exchanges are uneven
    deepspeed.comm.configure(enabled=rank() == 0)
    engine.backward(engine(batch(1)))
    deepspeed.comm.configure(enabled=True)
    result = deepspeed.comm.log_summary(show_straggler=True, return_dict=True)
    summary, stragglers = result["summary"], result["straggler_analysis"]
    assert summary["all_to_all"] and summary["reduce"] and "reduce" not in stragglers
    assert any(op.startswith("all_") for op in stragglers)
