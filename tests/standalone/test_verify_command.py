import base64
import json
import sys

import pytest
from config_files import for_trainer
from launching import ROOT, deepspeed_launcher, free_port, output_of, run, started

pytestmark = pytest.mark.slow
FP32 = {"bf16": {}, "fp16": {}, "optimizer": {"type": "AdamW", "params": {"lr": "auto", "torch_adam": True}}}
WITH_A_FAULT = """
import sys, deepspeed_ext, deepspeed_ext.cli
initialize = deepspeed_ext.initialize

def faulty(**arguments):
    engine, *others = initialize(**arguments)
    if engine.global_rank == 1:
        engine.register_grad_hook(lambda name, grad: grad * 1.01, "local", "layers.1.out.weight")
    return engine, *others

deepspeed_ext.initialize = faulty
sys.exit(deepspeed_ext.cli.main(["verify", *sys.argv[1:]]))
"""
PRINTS_THE_BACKEND = (
    "import sys, deepspeed; print(sys.argv[1:], deepspeed.get_accelerator().communication_backend_name())"
)


@pytest.fixture
def config(tmp_path):
    (path := tmp_path / "config.json").write_text(json.dumps(for_trainer(3) | FP32))
    return f"--config={path}"


@pytest.mark.long
def test_it_starts_its_own_ranks_and_needs_no_extra(config, tmp_path):
    absent = dict.fromkeys(["transformers", "accelerate", "peft", "safetensors", "matplotlib", "mpi4py"])
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update({absent})")
    path = f"{tmp_path}:{ROOT}"
    output = run([sys.executable, "-m", "deepspeed_ext.cli", "verify", config], cwd=tmp_path, PYTHONPATH=path)
    assert "Ranks: 2 on cpu" in output and output.count("  agree ") == 5 and output.count("PASSED") == 1


@pytest.mark.long
def test_two_nodes(config):
    world = base64.urlsafe_b64encode(json.dumps({"first": [0], "second": [0]}).encode()).decode()
    launch = [sys.executable, "-m", "deepspeed.launcher.launch", f"--world_info={world}", "--master_addr=127.0.0.1"]
    launch, program = [*launch, f"--master_port={free_port()}", "--module"], ["deepspeed_ext.verify", config]
    with (
        started([*launch, "--node_rank=0", *program]) as first,
        started([*launch, "--node_rank=1", *program]) as second,
    ):
        assert "PASSED" in output_of(first) and "```" not in output_of(second)


def test_a_fault_of_one_percent_on_one_rank_fails_it(config, tmp_path):
    (script := tmp_path / "faulty.py").write_text(WITH_A_FAULT)
    with started([*deepspeed_launcher(), script, config]) as process:
        output = output_of(process, succeeds=False)
    assert process.returncode == 1 and "MISMATCH gradients" in output and "at layers.1.out.weight" in output
    assert "agree    weights, DeepSpeed against the twin" in output


@pytest.mark.parametrize("as_module", [False, True])
def test_a_program_that_is_run_over_gloo(as_module, tmp_path):
    (tmp_path / "program.py").write_text(PRINTS_THE_BACKEND)
    program = ["-m", "program"] if as_module else ["program.py"]
    output = run(
        [sys.executable, "-m", "deepspeed_ext.verify.over_gloo", *program, "-q"], cwd=tmp_path, DS_ACCELERATOR="cuda"
    )
    assert "['-q'] gloo" in output
