"""`monitor.samples`: records name the samples with the largest gradients."""

import json

import pytest
import torch
import torch.distributed as dist
from harness import DEVICE, Batch, Setup, assert_identical, batch, rank, seeded, weights, world_size
from language_models import llama, tokenizer, tokens
from torch import nn
from transformers import T5Config, T5ForConditionalGeneration

from deepspeed_ext.cli import main
from deepspeed_ext.errors import ConfigError
from deepspeed_ext.monitor.history import read_history
from deepspeed_ext.monitor.report import write_report

SETUPS = [Setup(3, "fp16"), *(pytest.param(Setup(stage), marks=pytest.mark.slow) for stage in range(3))]


def network():
    return nn.Sequential(nn.Linear(4, 5), nn.ReLU(), nn.Linear(5, 2))


def loss_of(model, x):
    return model(x.to(next(model.parameters()).dtype)).float().square().sum() / 3


def monitored(setup, path, make_model=network, **settings):
    def still(params):
        return torch.optim.SGD(params, 0.0)

    return setup.engine(make_model, still, ext={"monitor": {"path": str(path), "samples": 4, **settings}})


def records_in(path):
    dist.barrier()
    return [json.loads(line, parse_constant=pytest.fail) for line in path.read_text().splitlines()]


def places(record):
    return [(each["rank"], each["micro_step"], each["row"]) for each in record["samples"]]


@pytest.mark.parametrize("setup", SETUPS, ids=str)
def test_records_name_the_largest_samples_of_their_window(setup, shared_path):
    engine, model = monitored(setup.but(gas=2), shared_path / "grads.jsonl", every=2), seeded(network)
    for number in range(4):
        x = batch(number).randn(3, 4)
        if number == 2:  # neither a dropped window nor a probe counts
            for _ in range(2):
                engine.backward(loss_of(engine, 3 * x))
            engine.grads.discard()
        with engine.per_sample() as own:
            engine.scale(loss_of(engine, x)).backward() if number % 2 else engine.backward(loss_of(engine, x))
        with engine.probe():
            engine.backward(loss_of(engine, 9 * x))
        engine.step()
        assert len(torch.overrides._get_current_function_mode_stack()) == (number == 2)

    def norm_of(other, micro_step, row):
        loss = loss_of(model, Batch((2 + micro_step, other)).randn(3, 4)[row].cpu())
        return torch.cat([grad.flatten() for grad in torch.autograd.grad(loss, [*model.parameters()])]).norm().item()

    everything = [(other, step, row) for other in range(world_size()) for step in range(2) for row in range(3)]
    expected = sorted(everything, key=lambda place: -norm_of(*place))[:4]
    (record,) = records_in(shared_path / "grads.jsonl")
    assert places(record) == expected
    assert [each["norm"] for each in record["samples"]] == pytest.approx([norm_of(*p) for p in expected], rel=1e-2)
    assert own.global_norm().tolist() == pytest.approx([norm_of(rank(), 1, row) for row in range(3)], rel=1e-2)


@pytest.mark.ranks(2)
def test_the_report_finds_a_corrupt_sample_and_the_source_of_nan(shared_path):
    path = shared_path / "grads.jsonl"
    engine, plain = (
        Setup(2).engine(network, ext={"monitor": {"path": str(path), "samples": 2}}),
        Setup(2).engine(network),
    )
    for each in (engine, plain):
        each.optimizer.param_groups[0]["lr"] = 1e-5
        for step in range(1, 10):
            x = batch(step).randn(3, 4)
            x[2] *= 30 if (step, rank()) == (5, 1) else 1
            x[1] *= torch.nan if (step, rank()) == (8, 0) else 1
            each.backward(loss_of(each, x))
            each.step()
    assert_identical(weights(engine), weights(plain))
    assert records_in(path)[7]["samples"][0] == {"rank": 0, "micro_step": 0, "row": 1, "norm": None}
    report = write_report(read_history(path))
    nan, bad_rows = report.split("\n\n")[1:3]
    assert nan.startswith("1. NaN or Inf") and nan.endswith("step 8, rank 0, micro-step 0, row 1: NaN or Inf")
    assert bad_rows.startswith("2. Bad rows") and "step 5, rank 1, micro-step 0, row 2: norm" in bad_rows


@pytest.mark.ranks(2)
def test_weights_with_no_per_sample_gradient_are_left_out_with_a_warning(shared_path):
    def mixing():
        return nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Linear(5, 2))

    def step(engine):
        engine.backward(loss_of(engine, batch(0).randn(3, 4)))
        engine.step()

    with pytest.warns(UserWarning, match=r"leaves 0\.weight, 0\.bias.* out of.*BatchNorm1d '1'"):
        step(monitored(Setup(1), shared_path / "grads.jsonl", mixing))
    step(engine := monitored(Setup(1), shared_path / "grads.jsonl", mixing, select="2.*"))
    assert [len(record.get("samples", ())) for record in records_in(shared_path / "grads.jsonl")] == [4, 4]
    engine(batch(0).randn(3, 4))
    engine.destroy()
    assert not torch.overrides._get_current_function_mode_stack()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("value", [True, -1, 1.5, "many"])
def test_a_wrong_count_is_named(value):
    with pytest.raises(ConfigError, match=r"monitor\.samples"):
        monitored(Setup(0), "unused.jsonl", samples=value)


@pytest.mark.ranks(2)
def test_a_loss_that_bypasses_the_engine_gets_a_warning(shared_path):
    engine = monitored(Setup(1), shared_path / "grads.jsonl")
    with pytest.warns(UserWarning, match="names no samples.*bypasses the engine"):
        engine.backward(loss_of(engine.module, batch(0).randn(3, 4)))
        engine.step()


def padded(data):
    ids, mask = tokens(data), torch.tensor([[1] * 6, [1] * 4 + [0] * 2], device=DEVICE)
    inputs = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
    return inputs, {(0, None): ids[0], (1, None): ids[1, :4]}


def packed(data):
    ids, positions = tokens(data), torch.tensor([[0, 1, 0, 1, 2, 3], [0, 1, 2, 0, 1, 2]], device=DEVICE)
    inputs = {"input_ids": ids, "position_ids": positions, "labels": ids.masked_fill(positions == 0, -100)}
    return inputs, {(0, 0): ids[0, :2], (0, 1): ids[0, 2:], (1, 0): ids[1, :3], (1, 1): ids[1, 3:]}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("inputs_of", [padded, packed])
def test_samples_have_their_losses_and_tokens_and_the_report_quotes_them(inputs_of, shared_path, capsys):
    path, model = shared_path / "grads.jsonl", seeded(llama).to(DEVICE)
    engine = monitored(Setup(3), path, llama, sample_tokens=3, samples=8)
    engine.backward(engine(**inputs_of(batch(0))[0]).loss)
    engine.step()
    (record,) = records_in(path)
    assert len(record["samples_by_loss"]) == len(record["samples"]) == 2 * len(inputs_of(batch(0))[1])
    for entry in record["samples_by_loss"]:
        inputs, samples = inputs_of(Batch((0, entry["rank"])))
        ids, labelled = samples[entry["row"], entry.get("document")], (inputs["labels"][:, 1:] >= 0).sum()
        losses = nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")
        grads = torch.autograd.grad(losses.sum() / labelled, list(model.parameters()))
        assert entry["loss"] == pytest.approx(losses.mean().item(), rel=1e-4)
        assert entry["norm"] == pytest.approx(torch.nn.utils.get_total_norm(grads).item(), rel=1e-4)
        assert entry["tokens"][entry["worst"]] == ids[1 + losses.argmax()] and len(entry["tokens"]) == min(len(ids), 3)
    assert sorted(record["samples_by_loss"], key=lambda each: -each["loss"]) == record["samples_by_loss"]
    tokenizer().save_pretrained(folder := shared_path / f"tokenizer{rank()}")
    assert main(["report", str(path), "--tokenizer", str(folder)]) == 0
    words = tokenizer().convert_ids_to_tokens(entry["tokens"])
    assert f"{words[entry['worst']]}<<" in capsys.readouterr().out


@pytest.mark.ranks(2)
@pytest.mark.parametrize("length", [4, 6], ids=["shorter target", "target as long as the input"])
def test_an_encoders_input_is_quoted_beside_the_target(length, shared_path):
    def t5():
        sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0}
        return T5ForConditionalGeneration(T5Config(vocab_size=len(tokenizer()), decoder_start_token_id=0, **sizes))

    engine = monitored(Setup(1), path := shared_path / "grads.jsonl", t5, sample_tokens=8, select="*.wi.weight")
    inputs, sources = padded(batch(0))
    labels = tokens(batch(1))[:, :length].contiguous()
    engine.backward(engine(**inputs | {"labels": labels}).loss)
    engine.step()
    own = [entry for entry in records_in(path)[0]["samples_by_loss"] if entry["rank"] == rank()]
    report = write_report(read_history(path), decode := lambda ids: "".join(f"<{each}>" for each in ids))
    for entry in own:
        assert entry["tokens"] == labels[entry["row"]].tolist()
        assert entry["input_tokens"] == sources[entry["row"], None].tolist()
        assert f'input:  "{decode(entry["input_tokens"])}"\n      target: "' in report
    assert len(own) == 2
