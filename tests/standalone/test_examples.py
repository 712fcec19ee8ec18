import math
import re

import pytest
from launching import ROOT, deepspeed_launcher, free_port, run

pytestmark = pytest.mark.slow


def run_example(name, *arguments):
    return run([*deepspeed_launcher(), ROOT / "examples" / name, *arguments], HF_HUB_OFFLINE="1")


def numbers_after(text, output):
    return [float(number) for number in re.findall(rf"{text} (\d[\d.e+-]*\d)", output)]


@pytest.mark.timeout(600)
def test_demo(tmp_path):
    output = run_example("demo.py", f"--records={tmp_path / 'grads.jsonl'}")
    first, *_, last = numbers_after("loss", output)
    assert last < 0.7 * first
    assert "v_proj.weight has shape (128, 128)" in output and "through the native kernels" in output
    report = run(["deepspeed-ext", "report", tmp_path / "grads.jsonl"])
    assert "150 records of 30 parameters" in report and "step 100, rank 1, micro-step 0, row 5: loss" in report
    assert report.startswith("Verdict: 1 likely cause.\n\n1. Bad rows") and "Loss: 5." in report


@pytest.mark.long
def test_accelerate():
    *updates, _ = re.split(r"(?<=all together: \d\.\d{4})", run_example("with_accelerate.py"))
    assert len(updates) == 4
    for output in updates:
        assert len(norms := numbers_after("weight:", output)) == 21 and min(norms) > 0
        assert numbers_after("all together:", output) == [pytest.approx(math.hypot(*norms), abs=1e-3)]


def test_trainer():
    assert "changed in rows 48 to 63" in run_example("with_trainer.py")


@pytest.mark.long
def test_trl():
    norms = numbers_after("the largest norm is", run_example("with_trl.py"))
    assert len(norms) == 3 and min(norms) > 0


@pytest.mark.long
def test_lightning():
    output = run_example("with_lightning.py")
    assert re.findall(r"update (\d): the largest", output) == list("1234")
    assert re.findall(r"the global norm \S+ at step (\d)", output) == list("13")


@pytest.mark.long
def test_token_gradients():
    differences = numbers_after("from plain PyTorch", run_example("token_gradients.py"))
    assert len(differences) == 2 and max(differences) < 0.02


@pytest.mark.long
def test_lora_on_experts(tmp_path):
    output = run_example("lora_on_experts.py", f"--out={tmp_path}")
    assert numbers_after("differ by at most", output)[0] < 1e-5 < numbers_after("moved them by", output)[0]
    assert (tmp_path / "adapter" / "adapter_model.safetensors").exists()


SCRIPT = """
import accelerate, torch
accelerate.PartialState(cpu=True)
accelerator = accelerate.Accelerator()
model = torch.nn.Linear(2, 1)
loader = torch.utils.data.DataLoader(torch.ones(12, 2), batch_size=1)
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
model.register_step_hook(lambda e: print(f"stage {e.zero_optimization_stage():d} {e.grads.norms('bias')}"))
for x in loader:
    with accelerator.accumulate(model):
        accelerator.backward(model(x).sum())
        optimizer.step()
"""
YAML = """
distributed_type: DEEPSPEED
num_processes: 2
mixed_precision: "no"
deepspeed_config: {zero_stage: 2, gradient_accumulation_steps: 2, zero3_init_flag: false}
"""


@pytest.mark.long
def test_accelerates_yaml(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "config.yaml").write_text(YAML)
    address = ["--main_process_ip=127.0.0.1", f"--main_process_port={free_port()}"]
    output = run(
        ["accelerate", "launch", "--config_file=config.yaml", *address, "-m", "deepspeed_ext", "train.py"], cwd=tmp_path
    )
    assert output.count("stage 2 {'bias': 1.0}") == 2 * 3
