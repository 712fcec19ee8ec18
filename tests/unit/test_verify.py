"""`verify` raises no false alarm on users' configs, and finds planted faults."""

import re

import pytest
import torch
from config_files import for_trainer
from deepspeed.accelerator import get_accelerator
from harness import rank, skip_unless_deepspeed_has

import deepspeed_ext
from deepspeed_ext.verify import report
from deepspeed_ext.verify.check import CannotRun, check
from deepspeed_ext.verify.config import adapt
from deepspeed_ext.verify.model import Size
from deepspeed_ext.verify.rank import this_machine

SIZE = Size(width=64, layers=1, length=8, vocabulary=61)
CPU = {"device": "cpu", "pin_memory": True}
FP32, FP16 = {"bf16": {"enabled": False}, "fp16": {"enabled": False}}, {"fp16": {"enabled": True}}


def checked(original):
    config, _ = adapt(original, this_machine(SIZE))
    result = check(config, SIZE, torch.device(get_accelerator().current_device_name()))
    return result, "\n".join(report.findings(result))


def optimizer(kind, **params):
    return {"optimizer": {"type": kind, "params": params}}


def autocast(dtype):
    return {"torch_autocast": {"enabled": True, "dtype": dtype, "lower_precision_safe_modules": ["their.Module"]}}


QUICK = {
    "stage 3, offloaded": for_trainer(3, offload_optimizer=CPU, offload_param=CPU),
    "stage 2, fp16": for_trainer(2) | FP16,
}
SLOW = {
    **{f"stage {stage}": for_trainer(stage) for stage in (0, 1, 2, 3, "auto")},
    **{f"stage {stage}, fp32": for_trainer(stage) | FP32 for stage in (0, 1, 3)},
    "stage 0, SGD": for_trainer(0) | optimizer("SGD", momentum=0.9, weight_decay=0.01),
    "stage 0, fp16": for_trainer(0) | FP16,
    "no ZeRO": {"train_batch_size": 512, "train_micro_batch_size_per_gpu": 4},
    "no optimizer": {"zero_optimization": {"stage": 2, "offload_optimizer": CPU}},
    "auto offload": for_trainer(3, offload_optimizer={"device": "auto"}, offload_param={"device": "none"}),
    "static scale": for_trainer(3) | {"fp16": {"enabled": True, "loss_scale": 2**30}},
    "round robin": for_trainer(2, round_robin_gradients=True),
    "leaf": for_trainer(3, leaf_module={"classes": ["TheirBlock"]}),
    "fp32 sums": for_trainer(1) | {"data_types": {"grad_accum_dtype": "fp32"}, "gradient_accumulation_steps": 64},
    "16-bit masters": for_trainer(2, offload_optimizer=CPU)
    | {"bf16": {"enabled": True, "bf16_master_weights_and_grads": True}},
    "bf16 messages": for_trainer(2) | FP32 | {"communication_data_type": "bf16"},
    "sum": for_trainer(2) | FP32 | {"gradient_allreduce_op": "sum"},
    "prescale": for_trainer(0) | FP32 | {"prescale_gradients": True, "gradient_predivide_factor": 2.0},
    "no norm": for_trainer(2, compute_grad_norm=False) | FP32 | {"gradient_clipping": 0},
    "tight clip": for_trainer(3) | {"gradient_clipping": 0.01},
    "bf16 autocast": for_trainer(3) | autocast("bfloat16"),
    **{f"fp16 autocast, stage {stage}": for_trainer(stage) | autocast("float16") for stage in (0, 2, 3)},
    "Adam": for_trainer(2) | FP32 | optimizer("Adam", lr=1e-6, betas=[0.8, 0.95], weight_decay=0.5),
    "L2": for_trainer(2) | FP32 | optimizer("Adam", adam_w_mode=False, weight_decay=0.5, torch_adam=True),
    "SGD": for_trainer(1) | optimizer("SGD", momentum=0.9) | {"zero_allow_untested_optimizer": True},
    "sync": for_trainer(3) | {"deepspeed_ext": {"sync": "step", "on_nonfinite": "raise"}},
}


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)])
@pytest.mark.ranks(2)
def test_no_false_alarm(name):
    skip_unless_deepspeed_has((QUICK | SLOW)[name].get("zero_optimization", {}))
    result, text = checked((QUICK | SLOW)[name])
    print(name, text)
    deciding = [finding for finding in result.findings if finding.decides]
    assert all(finding.difference.size < result.tolerance / 2 for finding in deciding), text
    assert {"gradients", "weights"} <= {finding.subject.partition(",")[0] for finding in deciding}
    assert len(result.costs) == 2 and all(cost.seconds > 0 for cost in result.costs.values())


@pytest.mark.ranks(1, 2, 3)
def test_where_deepspeed_is_wrong_the_twin_decides():
    result, text = checked({"fp16": {"enabled": True}, **optimizer("AdamW", torch_adam=True)})
    assert result.agrees and "differ   weights, DeepSpeed against the twin" in text, text


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_an_optimizer_that_the_twin_lacks():
    result, text = checked(for_trainer(2) | optimizer("RMSprop") | {"zero_allow_untested_optimizer": True})
    assert result.agrees and "only the first update's gradients decide" in text, text


OWN_PATHS = {
    "quantized gradients": for_trainer(3, zero_quantized_gradients=True),
    "Muon": {"zero_optimization": {"stage": 2}, **optimizer("Muon")},
}


@pytest.mark.slow
@pytest.mark.ranks(2)
@pytest.mark.parametrize("feature", OWN_PATHS)
def test_features_that_may_run_on_deepspeeds_own_path(feature):
    with torch.compiler.set_stance("force_eager"):
        result, text = checked(OWN_PATHS[feature])
    print(text)
    assert result.agrees and any(finding.decides for finding in result.findings), text
    assert feature == "Muon" or f"not available with {feature}" in text


def scale_a_shard(engine):
    if rank() == 1:
        engine.register_grad_hook(lambda name, grad: grad * 1.25, "shard", "layers.0.down.weight")


def forget_to_clip(engine):
    engine.optimizer.clip_grad = 0.0


def spoil_a_weight(engine):
    if rank() == 1:

        def spoil(*unused):
            engine.module.norm.gain.data.fill_(torch.nan)  # which the engine cannot see

        engine.register_forward_pre_hook(spoil)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("fault", "row"),
    [
        (scale_a_shard, r"MISMATCH gradients.* at layers\.0\.down\.weight"),
        (forget_to_clip, "MISMATCH weights"),
        (spoil_a_weight, "MISMATCH weights.* inf at"),
    ],
)
def test_a_planted_fault_shows_even_in_bf16(fault, row, monkeypatch):
    initialize = deepspeed_ext.initialize

    def faulty(**arguments):
        fault((results := initialize(**arguments))[0])
        return results

    monkeypatch.setattr(deepspeed_ext, "initialize", faulty)
    result, text = checked(for_trainer(2) | {"gradient_clipping": 0.3} | optimizer("AdamW", torch_adam=True))
    assert not result.agrees and re.search(row, text), text


@pytest.mark.ranks(2)
def test_nothing_is_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    logs = {name: {"enabled": True, "output_path": str(tmp_path)} for name in ("tensorboard", "csv_monitor")}
    others = {
        "flops_profiler": {"enabled": True, "output_file": "flops.txt"},
        "deepspeed_ext": {"monitor": {"select": "*.v_proj.*"}},
    }
    result, text = checked({"zero_optimization": {"stage": 1}, **logs, **others})
    assert result.agrees and not list(tmp_path.iterdir()), text


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"zero_optimization": {"stage": 7}}, "stage"),
        ({"deepspeed_ext": {"snyc": "step"}}, "Did you mean 'sync'"),
        (for_trainer(3, offload_param={"device": "nvme", "nvme_path": "/no/such"}), "must be a folder that exists"),
    ],
)
def test_a_config_that_cannot_run_is_no_mismatch(config, message):
    with pytest.raises(CannotRun, match=message):
        checked(config)
