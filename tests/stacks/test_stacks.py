"""Each fine-tuning stack trains a tiny Llama on two CPU ranks, with DeepSpeed's engine and under `deepspeed-ext run`.

`make test-stacks` installs them. CI does not run this.
"""

import json
import os
import re
import sys
from pathlib import Path

import pytest
import torch
import transformers

sys.path.insert(0, str(Path(__file__).parents[1] / "standalone"))
from launching import PROGRAMS, ROOT, free_port, run

STEPS = 4
ZERO = {
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "zero_allow_untested_optimizer": True,
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 100},
}
TRAINER = {
    "deepspeed": "zero.json",
    "output_dir": "output",
    "max_steps": STEPS,
    "learning_rate": 1e-2,
    "logging_steps": 1,
    "save_strategy": "no",
    "bf16": False,
    "fp16": False,
    "gradient_accumulation_steps": 1,
}


@pytest.fixture
def folder(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    torch.manual_seed(0)
    for part in (
        tokenizer,
        transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes)),
    ):
        part.save_pretrained(tmp_path / "model")
    rows = [{"instruction": f"Add {n} and 2.", "input": "", "output": f"That is {n + 2}."} for n in range(4 * STEPS)]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (tmp_path / "dataset_info.json").write_text(json.dumps({"rows": {"file_name": "rows.jsonl"}}))
    (tmp_path / "zero.json").write_text(json.dumps(ZERO))
    return tmp_path


def llamafactory(folder):
    own = {"model_name_or_path": "model", "stage": "sft", "do_train": True, "finetuning_type": "lora"}
    own |= {"dataset": "rows", "dataset_dir": ".", "template": "default", "per_device_train_batch_size": 2}
    (folder / "train.yaml").write_text(json.dumps(TRAINER | own | {"use_cpu": True, "overwrite_output_dir": True}))
    return ["llamafactory-cli", "train", "train.yaml"], {"FORCE_TORCHRUN": "1", "NPROC_PER_NODE": "2"}


def swift(folder):
    own = {"model": "model", "model_type": "llama", "template": "llama", "dataset": "rows.jsonl", "use_cpu": True}
    own |= {"per_device_train_batch_size": 2, "torch_dtype": "float32", "ddp_backend": "gloo", "use_hf": True}
    options = [text for key, value in (TRAINER | own).items() for text in (f"--{key}", str(value))]
    return ["swift", "sft", *options, "--dataloader_num_workers", "0"], {"NPROC_PER_NODE": "2"}


def axolotl(folder):
    own = {"base_model": "model", "datasets": [{"path": "rows.jsonl", "ds_type": "json", "type": "alpaca"}]}
    own |= {"micro_batch_size": 2, "sequence_len": 128, "optimizer": "adamw_torch", "dataset_num_proc": 1}
    (folder / "train.yaml").write_text(json.dumps(TRAINER | own | {"dataloader_num_workers": 0}))
    launcher = ["--launcher", "torchrun", "--", "--nproc_per_node=2", "--master_addr=127.0.0.1"]
    return ["axolotl", "train", "train.yaml", *launcher, f"--master_port={free_port()}"], {"AXOLOTL_DO_NOT_TRACK": "1"}


def openrlhf(folder):
    options = """--model.model_name_or_path model --data.dataset rows.jsonl --data.input_key instruction
        --data.output_key output --train.micro_batch_size 2 --train.batch_size 4 --train.max_epochs 1 --ds.zero_stage 3
        --ds.attn_implementation sdpa --adam.lr 1e-2""".split()
    launcher = ["deepspeed", "--num_gpus=2", "--master_addr=127.0.0.1", f"--master_port={free_port()}", "--module"]
    return [*launcher, "openrlhf.cli.train_sft", *options], {}


def losses_in(output):
    found = re.findall(r"(?:'loss': '?|gpt_loss=)([\d.]+)", output)
    return [float(text) for text in dict.fromkeys(found)]


def norms_in(output):
    return [float(text) for text in dict.fromkeys(re.findall(r"(?:'grad_norm': '?|grad_norm=)([\d.]+)", output))]


@pytest.mark.timeout(900)
def test_the_loop_on_the_oldest_accelerate():
    python = ROOT / "out" / "stacks" / "llamafactory" / "bin" / "python"
    assert "1.11.0" in run([python, "-c", "import accelerate; print(accelerate.__version__)"])
    tests = ["--module", "pytest", "-q", "-p", "pytest_timeout", "-m", "not slow", "tests/unit/test_accelerate.py"]
    tests += ["-k", "not trainers_callback"]  # this stack's Trainer divides the loss by another count of tokens
    environment = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}  # one of a package beneath is not in the stack's release
    assert " passed" in run([python, "scripts/launch", "2", *tests], PYTHONPATH=str(ROOT), **environment)


@pytest.mark.timeout(900)
@pytest.mark.parametrize("stack", [llamafactory, swift, axolotl, openrlhf])
def test_the_losses_are_deepspeeds(stack, folder):
    programs, outputs = ROOT / "out" / "stacks" / stack.__name__ / "bin", []
    paths = [Path(__file__).with_name("shims"), ROOT, *[ROOT / "out" / "deepspeed-0.19.6"] * (stack is openrlhf)]
    for prefix in ([], ["deepspeed-ext", "run", "--set", "monitor.samples=2", "--"]):
        command, environment = stack(folder)
        environment |= {"PATH": f"{programs}:{PROGRAMS}:{os.environ['PATH']}", "PYTHONPATH": ":".join(map(str, paths))}
        environment |= {"STACK": stack.__name__, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        outputs.append(run([*prefix, *command], cwd=folder, **environment))
    stock, ours = map(losses_in, outputs)
    assert ["the engine is on, at ZeRO stage 3" in output for output in outputs] == [False, True]
    assert len(stock) >= STEPS - 1 and ours == pytest.approx(stock, rel=2e-3)
    stock, ours = map(norms_in, outputs)
    assert len(stock) >= STEPS - 1 and ours == pytest.approx(stock, rel=2e-2)
    records = [json.loads(line) for line in (folder / "grads.jsonl").read_text().splitlines()]
    assert len(records) == STEPS and all(len(record["samples"]) == 2 for record in records)
