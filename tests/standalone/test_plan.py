"""`deepspeed-ext plan`, against the sizes that ZeRO promises and against the simulated device."""

import contextlib
import io
import json
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
from config_files import for_trainer
from launching import ON_CPU, run

from deepspeed_ext import cli

LLAMA = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 2}
LLAMA |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 32000, "max_position_embeddings": 4096}
NUMEL = 2 * 32000 * 4096 + 2 * (2 * 4096 * (4096 + 1024) + 3 * 4096 * 14336) + 5 * 4096
OWN = """
import os, torch
from torch import nn

class Own(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.first, self.second, self.between = nn.Embedding(1024, 1024), nn.Linear(1024, 1024, bias=False), between

    def forward(self, ids):
        return self.second(self.between(self.first(ids))).sum()

selects = lambda: Own(lambda x: x[x.sum(-1) > 0])
uses_numpy = lambda: Own(lambda x: x.detach().numpy())
crashes = lambda: Own(lambda x: os._exit(1))
with_batch = lambda tokens: (nn.Sequential(*(nn.Linear(512, 512) for _ in range(8))), torch.randn(tokens, 512))
no_model = lambda: 3
fails_in_backward = lambda: Own(lambda x: x.register_hook(lambda grad: 1 / 0) and x)
loops = lambda: Own(lambda x: [x for _ in iter(int, 1) if False])
masks = lambda: Own(lambda x: x * bool(torch.ones(4, device=x.device).bool().all()))
"""


def command(folder, arguments):
    os.chdir(folder)
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(io.StringIO()) as errors:
        status = cli.main(["plan", *arguments.split(), "--config=ds.json"])
    return errors.getvalue() if status else output.getvalue()


@pytest.fixture
def plan(tmp_path):
    """Each plan has a process to itself, but the libraries are imported once."""
    (context := multiprocessing.get_context("forkserver")).set_forkserver_preload(
        ["deepspeed.runtime.zero.muon.muon_optimizer", "transformers.models.llama.modeling_llama", "peft"]
    )
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    (tmp_path / "own.py").write_text(OWN)

    def make(arguments, config=None):
        (tmp_path / "ds.json").write_text(json.dumps(config or for_trainer(3)))
        with mock.patch.dict(os.environ, ON_CPU, HF_HUB_OFFLINE="1"), ProcessPoolExecutor(1, context) as process:
            output = process.submit(command, tmp_path, arguments).result()
        return json.loads(output) if "--json" in arguments else output

    return make


@pytest.mark.parametrize("stage", [*(pytest.param(stage, marks=pytest.mark.slow) for stage in range(3)), 3])
def test_each_kind_has_its_size(plan, stage):
    figures = plan(". --gpus=8 --tokens=4096 --json", for_trainer(stage))
    device, host = figures["device"], figures["host"]
    assert list(device) == list(host) == ["weights", "gradients", "optimizer", "buffers", "activations", "peak"]
    assert device["weights"] == pytest.approx(2 * NUMEL / (8 if stage == 3 else 1), rel=0.01)
    assert device["optimizer"] == pytest.approx(12 * NUMEL / (8 if stage else 1), rel=0.01)
    assert device["gradients"] == pytest.approx(2 * NUMEL * [1, 9 / 8, 1 / 8, 1 / 8][stage], rel=0.01)
    assert device["activations"] > 4096 * 32000 * 4  # the logits in fp32
    assert device["weights"] + device["optimizer"] + device["activations"] < device["peak"]
    assert 2 * device["peak"] <= sum(device.values()) and host["peak"] < 1 << 25
    assert figures["job"]["parameters"] == NUMEL and figures["notes"] == []


@pytest.mark.slow
def test_offloaded_state_is_the_hosts_and_may_exceed_this_machines_memory(plan, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | {"vocab_size": 1 << 23}))
    offload = {"offload_optimizer": {"device": "nvme", "nvme_path": "/none"}, "offload_param": {"device": "cpu"}}
    figures = plan(". --gpus=2 --tokens=8 --json", for_trainer(3, **offload) | {"tensor_parallel": {"autotp_size": 2}})
    share = figures["job"]["parameters"] / 2
    assert share > 3e10 and figures["device"]["optimizer"] == 0
    assert figures["host"]["optimizer"] == pytest.approx(12 * share, rel=0.01)
    assert figures["host"]["weights"] == pytest.approx(2 * share, rel=0.01)
    assert "NVMe" in figures["notes"][0] and '"tensor_parallel"' in figures["notes"][1]


@pytest.mark.slow
def test_the_changes_that_it_names_make_it_fit(plan):
    config = for_trainer(1) | {"train_micro_batch_size_per_gpu": 4}
    figures = plan(". --gpus=4 --tokens=8192 --gpu-memory=3.5 --json", config)
    changes = figures["changes"]
    assert figures["fits"] is False and figures["with_changes"]["device"] <= 3.5 * 2**30
    assert "1 row" in "".join(changes) and "offload_optimizer" in changes[-1]
    stage = 3 if '"stage": 3' in changes else 2 if '"stage": 2' in changes else 1
    config = for_trainer(stage, offload_optimizer={"device": "cpu", "pin_memory": True})
    checkpointing = "--checkpointing" * ("gradient checkpointing" in changes)
    assert "It fits in 3.5 GiB" in plan(f". --gpus=4 --tokens=2048 --gpu-memory=3.5 {checkpointing}", config)
    assert "but not enough" in plan("own:with_batch --gpus=1 --tokens=64 --gpu-memory=1e-5")


@pytest.mark.slow
def test_a_function_may_give_its_own_batch(plan):
    small, large = (plan(f"own:with_batch --gpus=2 --tokens={tokens} --json")["device"] for tokens in (1000, 2000))
    assert small["activations"] > 7 * 1000 * 512 * 2 and small["weights"] == large["weights"]
    assert large["activations"] == pytest.approx(2 * small["activations"], rel=0.05)
    adapters = plan("own.py:with_batch --gpus=2 --tokens=8 --lora=4 --checkpointing --json")["job"]
    assert adapters["trainable"] == 8 * 2 * 4 * 512


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ("uses_numpy", "(at own.py:14)"),
        ("crashes", "crashed"),
        ("fails_in_backward", "ZeroDivisionError: division by zero (at own.py:18)"),
        pytest.param("loops", "takes over 15 seconds", marks=pytest.mark.long),
    ],
)
def test_what_cannot_be_traced_is_named_and_still_gets_its_state(plan, model, cause):
    figures = plan(f"own:{model} --gpus=4 --tokens=64 --gpu-memory=1 --json")
    assert "could not be traced" in figures["notes"][0] and cause in figures["notes"][0]
    assert figures["device"]["activations"] is None and figures["fits"] is None
    assert figures["device"]["optimizer"] == pytest.approx(12 * 2 * 1024**2 / 4, rel=0.01)


@pytest.mark.slow
def test_a_forward_that_depends_on_values_is_named(plan):
    assert "depends on values at own.py:13" in plan("own:selects --gpus=4 --tokens=64")
    assert plan("own:masks --gpus=4 --tokens=64 --json")["notes"] == []


@pytest.mark.slow
def test_whisper_gets_its_sound_and_a_missing_image_is_named(plan, tmp_path):
    whisper = {"model_type": "whisper", "architectures": ["WhisperForConditionalGeneration"], "vocab_size": 51865}
    (tmp_path / "config.json").write_text(json.dumps(whisper))
    figures = plan(". --gpus=2 --tokens=8 --json")
    assert figures["notes"] == [] and figures["device"]["activations"] > 4 * 1500 * 1536 * 2  # the encoder's MLPs
    llava = {"model_type": "llava", "architectures": ["LlavaForConditionalGeneration"], "text_config": LLAMA}
    (tmp_path / "config.json").write_text(json.dumps(llava))
    assert "The batch has no images" in plan(". --gpus=2 --tokens=8", for_trainer(2))


@pytest.mark.slow
def test_the_rows_follow_from_the_whole_batch(plan):
    job = plan("own:masks --gpus=4 --tokens=64 --json", {"train_batch_size": 32, "gradient_accumulation_steps": 2})[
        "job"
    ]
    assert (job["rows"], job["length"], job["accumulation"]) == (4, 16, 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "config", "message"),
    [
        ("missing/", None, "Cannot read a model's config from missing/"),
        ("own:missing", None, "Cannot load own:missing"),
        ("own:no_model", None, "must return a model"),
        (".", LLAMA, "is not a DeepSpeed config"),
        (".", for_trainer(7), "DeepSpeed refuses"),
    ],
)
def test_bad_input_is_named(plan, model, config, message):
    assert message in plan(f"{model} --gpus=2 --tokens=8", config)


@pytest.mark.parametrize("option", ["--gpus=0", "--tokens=1e3", "--tokens=9999999999", "--gpu-memory=nan", "--lora=-1"])
def test_bad_numbers_are_refused(option, capsys):
    with pytest.raises(SystemExit):
        cli.main(["plan", ".", "--config=ds.json", "--gpus=1", "--tokens=1", option])
    assert f"argument {option.partition('=')[0]}:" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.timeout(900)
def test_the_peak_is_the_simulated_devices():
    assert "The worst of 9" in run([sys.executable, Path(__file__).with_name("plan_check.py"), 0, 9, 2])
