import csv
import json
import math
import statistics

import pytest
import torch
import torch.distributed as dist
from harness import (
    DEVICE,
    EACH_STORAGE,
    STAGES,
    Setup,
    Traffic,
    assert_identical,
    batch,
    from_all_ranks,
    master_weights,
    native_collectives,
    rank,
    train,
    weights,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from deepspeed_ext import DeepSpeedExtError
from deepspeed_ext.monitor.history import read_history
from deepspeed_ext.monitor.report import write_report


def monitored(setup, path, **settings):
    return setup.engine(ext={"monitor": {"path": str(path), **settings}})


def records_in(path):
    dist.barrier()
    return [json.loads(line, parse_constant=pytest.fail) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("setup", EACH_STORAGE, ids=str)
@pytest.mark.pairwise
def test_records_hold_the_statistics_before_clipping(setup, shared_path):
    setup, path, expected = setup.but(gas=2, clip=0.01), shared_path / "new" / "grads.jsonl", []
    engine = monitored(setup, path, every=2)
    engine.register_step_hook(lambda engine: expected.append((engine.grads.stats(), weights(engine))))
    train(engine, 4)
    records = records_in(path)
    assert [(record["version"], record["step"]) for record in records] == [(1, 2), (1, 4)]
    for record, (stats, values) in zip(records, expected[1::2], strict=True):
        for column, field in enumerate(["norm", "max_abs", "mean", "zero_fraction", "nonfinite_count"]):
            assert record[field] == pytest.approx(
                {name: row[column] for name, row in stats.items()}, rel=1e-6, abs=1e-9
            )
        ratios = {name: row.norm / values[name].norm().item() for name, row in stats.items()}
        assert record["grad_to_weight"] == pytest.approx(ratios, rel=1e-5)
        assert record["global_norm"] == pytest.approx(math.hypot(*(row.norm for row in stats.values())))
        assert record["nonfinite"] == []
    assert_identical(weights(engine), weights(train(setup.engine(), 4)))


@pytest.mark.parametrize("stage", STAGES)
def test_a_record_costs_one_collective(stage, shared_path):
    counts = []
    for engine in (Setup(stage).engine(), monitored(Setup(stage), shared_path / "grads.jsonl")):
        with native_collectives(), Traffic() as traffic:
            train(engine, 1)
        counts.append(traffic.calls)
    assert counts[1] == counts[0] + 1


@pytest.mark.ranks(2)
@pytest.mark.parametrize("setup", [Setup(0), Setup(2, "bf16"), Setup(3)], ids=str)
def test_the_verdict_names_the_group_whose_rate_is_too_high(setup, shared_path):
    def layers():
        return nn.Sequential(*(nn.Linear(12, 12) for _ in range(4)))

    def two_groups(params):
        params = list(params)
        return torch.optim.AdamW([{"params": params[4:6], "lr": 2e-2}, {"params": params[:4] + params[6:]}], lr=1e-4)

    engine = setup.engine(layers, two_groups, ext={"monitor": {"path": str(path := shared_path / "grads.jsonl")}})
    for number in range(8):
        engine.backward(engine(batch(number).randn(4, 12, dtype=engine.module[0].weight.dtype)).float().square().mean())
        engine.step()
    first, second, *_ = records_in(path)
    assert list(first["norm"]) == [name for name, _ in engine.module.named_parameters()] and "parameters" not in second
    assert [first["parameters"][f"{n}.weight"] for n in (1, 2)] == [{"numel": 144, "group": n} for n in (1, 0)]
    assert "1. The rate is too high, in 2 of 8 parameters\n   2.*\n" in write_report(read_history(path))


@pytest.mark.ranks(2)
def test_a_record_has_the_limit_that_the_program_clipped_at_and_the_norm_from_before(shared_path):
    engine = monitored(Setup(2, clip=0.5), path := shared_path / "grads.jsonl")
    engine.backward(engine(batch(0)))
    norm = engine._training.updater.clip_norm(0.001)  # as accelerate's clip_grad_norm_ does
    engine.step()
    train(engine, 1)
    first, second = records_in(path)
    assert (first["clipping"], first["global_norm"], second["clipping"]) == (0.001, pytest.approx(norm), 0.5)


def test_select_nan_out_of_turn_and_resuming_after_a_cut_line(shared_path):
    path = shared_path / "grads.jsonl"
    engine = train(monitored(Setup(3), path, every=2, select="blocks.0.up.*"), 2)
    engine.backward(engine(batch(0)) * (math.nan if rank() == 1 else 1))
    engine.step()
    first, spoiled = records_in(path)
    assert list(first["norm"]) == ["blocks.0.up.weight", "blocks.0.up.bias"]
    assert list(first["layer_noise_scale"]) == ["blocks.0.up"]
    assert (spoiled["step"], spoiled["global_norm"], spoiled["norm"]["blocks.0.up.bias"]) == (3, None, None)
    assert {"name": "gain", "rank": 1, "micro_step": 0} in spoiled["nonfinite"]
    assert spoiled["nonfinite_count"]["blocks.0.up.bias"] == 13

    engine.save_checkpoint(shared_path)
    if rank() == 0:
        path.write_text(path.read_text()[:-40])
    resumed = monitored(Setup(3), path)
    resumed.load_checkpoint(shared_path)
    train(resumed, 1)
    dist.barrier()
    lines = path.read_text().splitlines()
    assert [json.loads(lines[i])["step"] for i in (0, 2)] == [2, 4] and len(lines) == 3


def test_two_engines_a_rerun_and_a_resumed_run_in_one_file(shared_path):
    path = shared_path / "grads.jsonl"
    engines = [monitored(Setup(2), path), monitored(Setup(0), path)]
    for number in range(3):
        for engine in engines:
            engine.backward(engine(batch(0)) * (math.nan if (number, engine) == (1, engines[0]) else 1))
            engine.step()
    rerun = train(monitored(Setup(2), path, every=2), 5)
    rerun.save_checkpoint(shared_path)
    train(rerun, 3)
    (resumed := monitored(Setup(2), path, every=2)).load_checkpoint(shared_path)
    train(resumed, 1)
    dist.barrier()
    found = [(run.steps.tolist(), list(run.nonfinite)) for run in read_history(path).runs]
    assert found == [([1, 2, 3], [2]), ([1, 2, 3], []), ([2, 4, 6], [])]


@pytest.mark.parametrize("setup", [Setup(0), Setup(3, "fp16", gas=2)], ids=str)
def test_an_update_that_a_step_hook_discards_is_recorded_with_its_norm(setup, shared_path):
    engine, norms = monitored(setup, path := shared_path / "grads.jsonl", every=3), []

    def skip_the_second(engine):
        norms.append(math.hypot(*engine.grads.norms().values()))
        if len(norms) == 2:
            engine.grads.discard()

    engine.register_step_hook(skip_the_second)
    assert train(engine, 2).get_global_grad_norm() == pytest.approx(norms[1])
    train(engine, 1)
    found = [(record["step"], record["skipped"], record["global_norm"]) for record in records_in(path)]
    assert found == [(2, True, pytest.approx(norms[1])), (3, False, pytest.approx(norms[2]))]
    assert f"step hook skipped: 1 (step 2 with norm {norms[1]:.3g})" in write_report(read_history(path))


@pytest.mark.parametrize("path", ["/dev/full", "/dev/null/grads.jsonl"])
def test_a_file_that_cannot_be_written_warns_once(path, recwarn):
    Setup(2).twin().train(3).assert_weights(train(monitored(Setup(2), path), 3))
    assert sum("monitor cannot write" in str(warning.message) for warning in recwarn) == (rank() == 0)


def test_a_selection_that_matches_nothing_is_named_at_start(shared_path):
    with pytest.raises(DeepSpeedExtError, match=r"deepspeed_ext\.monitor\.select.*matches no parameter"):
        monitored(Setup(0), shared_path / "grads.jsonl", select="*.v_proj.*")


def test_deepspeeds_monitors_get_the_same_figures(shared_path):
    outputs = {
        name: {"enabled": True, "output_path": str(shared_path), "job_name": name}
        for name in ("tensorboard", "csv_monitor")
    }
    path = shared_path / "grads.jsonl"
    train(Setup(3).engine(ext={"monitor": {"path": str(path)}}, **outputs), 3)
    expected = [record["norm"]["embed.weight"] for record in records_in(path)]
    events = EventAccumulator(str(shared_path / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("grads/norm/embed.weight")] == pytest.approx(expected)
    assert [event.step for event in events.Scalars("grads/global_norm")] == [
        event.step for event in events.Scalars("Train/Samples/lr")
    ]
    with (shared_path / "csv_monitor" / "grads_norm_embed.weight.csv").open() as file:
        assert [float(value) for _, value in list(csv.reader(file))[1:]] == pytest.approx(expected)


class KnownNoise(nn.Module):
    """Each sample's gradient is 1 in every element, plus noise of variance 4 for `calm` and 36 for `noisy`."""

    def __init__(self):
        super().__init__()
        self.calm, self.noisy = nn.Linear(400, 1, bias=False), nn.Linear(400, 1, bias=False)

    def forward(self, data):
        noise = data.randn(2, 2, 400)
        return (self.calm(1 + 2 * noise[0]) + self.noisy(1 + 6 * noise[1])).mean()


@pytest.mark.parametrize("setup", [Setup(0), Setup(1, gas=3), Setup(2, gas=3), Setup(3, gas=2, sync="step")], ids=str)
def test_noise_scale_on_a_problem_whose_value_is_known(setup, shared_path):
    path = shared_path / "grads.jsonl"
    train(setup.engine(KnownNoise, ext={"monitor": {"path": str(path)}}), 60)
    records = records_in(path)[30:]
    assert statistics.mean(record["noise_scale"] for record in records) == pytest.approx(20, rel=0.1)
    for layer, value in {"calm": 4, "noisy": 36}.items():
        assert statistics.mean(record["layer_noise_scale"][layer] for record in records) == pytest.approx(
            value, rel=0.15
        )


def test_the_loss_scale_does_not_enter_the_noise_scale(shared_path):
    scales = []
    for precision in ("fp32", "fp16"):
        train(monitored(Setup(2, precision, gas=4), path := shared_path / precision), 3)
        scales.append(records_in(path)[-1]["noise_scale"])
    assert scales[0] == pytest.approx(scales[1], rel=0.05) and torch.tensor(scales, device=DEVICE).gt(0).all()


@pytest.mark.parametrize("setup", [*EACH_STORAGE, Setup(0, "bf16"), Setup(2, "bf16")], ids=str)
@pytest.mark.parametrize("layout", ["flat", "whole"])
@pytest.mark.pairwise
def test_the_loss_the_rates_and_the_size_of_the_update(setup, layout, shared_path):
    setup, path = setup.but(gas=2, clip=0.3), shared_path / "grads.jsonl"
    engine = train(setup.engine(ext={"monitor": {"path": str(path)}, "optimizer_layout": layout}), 1)
    before, visible, losses = master_weights(engine), weights(engine), []
    for number in range(2):
        engine.backward(loss := engine(batch(number)))
        losses += from_all_ranks(loss.item())
        engine.step()
    after, record = master_weights(engine), records_in(path)[1]
    assert record["loss"] == pytest.approx(statistics.mean(losses), rel=1e-5) and record["lr"] == [0.1]
    ratios = {name: ((after[name] - before[name]).norm() / visible[name].norm()).item() for name in record["norm"]}
    assert record["update_to_weight"] == pytest.approx(ratios, rel=1e-4)


@pytest.mark.ranks(2)
def test_the_update_of_a_large_weight_is_sampled(shared_path):
    path = shared_path / "grads.jsonl"
    engine = Setup(3).engine(lambda: nn.Linear(512, 256, bias=False), ext={"monitor": {"path": str(path)}})
    before = weights(engine)["weight"]
    engine(batch(0).randn(64, 512)).square().mean().backward()
    engine.step()
    (record,), change = records_in(path), weights(engine)["weight"] - before
    assert record["update_to_weight"]["weight"] == pytest.approx((change.norm() / before.norm()).item(), rel=0.03)
    assert record["loss"] is None


@pytest.mark.ranks(2)
def test_one_spike_does_not_lift_the_noise_scale(shared_path):
    engine = Setup(1).engine(KnownNoise, ext={"monitor": {"path": str(path := shared_path / "grads.jsonl")}})
    for number in range(40):
        engine.backward(engine(batch(number)) * (30 if (number, rank()) == (30, 1) else 1))
        engine.step()
    scales = [record["noise_scale"] for record in records_in(path)]
    assert max(scales[30:]) < 1.25 * scales[29]
