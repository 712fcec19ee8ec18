"""Each private name of DeepSpeed's or torch's that the package uses is checked at start, and stays in its place."""

import ast
import functools
import importlib
import inspect
import re
from pathlib import Path

import pytest
import torch
from deepspeed.runtime.engine import DeepSpeedEngine

import deepspeed_ext
from deepspeed_ext import _torch
from deepspeed_ext.compat import functions
from deepspeed_ext.compat import names as compat

ROOT = Path(deepspeed_ext.__file__).parent
TABLES = [compat.OF_MODULES_AND_CLASSES, compat.OF_INSTANCES, compat.IN_SOURCE, *compat.SINCE.values(), functions.USES]
DEEPSPEEDS = {name for table in TABLES for names in table.values() for name in re.findall(r"\w+", names)}
TORCHS = {"_foreach_", "_initialized", "_is_in_bad_fork"} | {
    part
    for name in _torch.PRIVATE_NAMES + _torch.FOR_THE_PLAN + _torch.OF_MODULES + _torch.OF_SCHEDULERS
    for part in name.split(".")
}
OF_PYTHON = {"_asdict", "_fields", "_replace", "_getframe", "_current_frames"}
OF_OTHERS = {"integrations/safetensors.py": {"_remove_duplicate_names"}}
OF_OTHERS["runtime/from_pretrained.py"] = {"_weight_conversions", "_is_hf_initialized"}
KNOW_DEEPSPEEDS_INSIDES = ("compat/", "zero3/", "checkpoint/", "training/", "runtime/")
MAY_IMPORT_DEEPSPEED = (*KNOW_DEEPSPEEDS_INSIDES, "config/", "verify/", "plan/", "run/", "entry.py")
OF_OTHERS["integrations/accelerate/prepare.py"] = {"_models", "_optimizers", "_custom_objects"}
OF_OTHERS["integrations/trainer_reports.py"] = {"_after_closure"}


def is_private(name):
    return bool(re.fullmatch(r"(_[A-Za-z]|ds_)\w*", name))


@functools.cache
def words_of_deepspeed():
    """In the modules that we build on."""
    paths = {place.partition(":")[0] for place in compat.OF_MODULES_AND_CLASSES}
    sources = (inspect.getsource(importlib.import_module(f"deepspeed.{path}".rstrip("."))) for path in paths)
    return set(re.findall(r"(?:\.|def )(_\w+)", "".join(sources)))


def private_names(source, subclasses_deepspeed):
    """Those that the source reaches for in other objects. In a subclass of DeepSpeed's, `self` is such an object."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute):
            is_own = ast.unparse(node.value) in ("self", "cls", "super()")
            if not is_own or (subclasses_deepspeed and node.attr in words_of_deepspeed()):
                yield node.attr
        elif isinstance(node, ast.ClassDef) and node.bases and subclasses_deepspeed:
            yield from {getattr(item, "name", "") for item in node.body} & words_of_deepspeed()
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from [*node.module.split("."), *(alias.name for alias in node.names)]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value
        elif isinstance(node, ast.keyword) and node.arg:
            yield node.arg


@functools.cache
def our_own_names():
    defined = re.findall(
        r"(?:self\.|def |class |^ +)(_\w+)(?:\(|:| =|, )", "".join(map(Path.read_text, ROOT.rglob("*.py"))), re.M
    )
    return set(defined) - words_of_deepspeed() - set(dir(torch.nn.Module())) - set(dir(torch.Tensor)) | OF_PYTHON


def violations(place, source):
    is_inside = place.startswith(KNOW_DEEPSPEEDS_INSIDES)
    allowed = our_own_names() | (DEEPSPEEDS if is_inside else TORCHS if place == "_torch.py" else set())
    subclasses = is_inside and bool(re.search(r"^class \w+\(.*(Engine|Optimizer|Offload|_Stock|Groups)", source, re.M))
    found = {name for name in private_names(source, subclasses) if is_private(name)} - allowed
    found -= OF_OTHERS.get(place, set())
    if not place.startswith(MAY_IMPORT_DEEPSPEED) and re.search(r"^ *(from|import) deepspeed\b", source, re.M):
        found.add("deepspeed")
    return found


def test_every_private_name_is_listed_and_in_its_place():
    sources = {str(path.relative_to(ROOT)): path.read_text() for path in ROOT.rglob("*.py")}
    assert {place: found for place, source in sources.items() if (found := violations(place, source))} == {}


@pytest.mark.parametrize(
    ("place", "source", "name"),
    [
        ("runtime/x.py", "engine._get_model_parameters()", "_get_model_parameters"),
        ("runtime/x.py", "class A(DeepSpeedEngine):\n def _save_moe_checkpoint(self): ...", "_save_moe_checkpoint"),
        ("runtime/x.py", "class A(DeepSpeedEngine):\n def f(self): self._curr_ckpt_path", "_curr_ckpt_path"),
        ("runtime/x.py", "getattr(param, 'ds_summary', None)", "ds_summary"),
        ("runtime/x.py", "tensor._version", "_version"),
        ("gradients/x.py", "param.ds_shape", "ds_shape"),
        ("gradients/x.py", "import deepspeed", "deepspeed"),
        ("_torch.py", "torch._inductor", "_inductor"),
    ],
)
def test_a_planted_use_is_found(place, source, name):
    assert violations(place, source) == {name}


def test_a_name_that_torch_has_lost_is_named(monkeypatch):
    monkeypatch.delattr(torch.autograd, "_is_checkpoint_valid")
    with pytest.raises(deepspeed_ext.DeepSpeedExtError, match=r"relies on autograd\._is_checkpoint_valid"):
        compat.check_deepspeed()


def test_each_name_that_we_replace_in_deepspeeds_code_is_checked_at_start():
    promised = set(re.findall(r"\w+", " ".join(functions.USES.values())))
    not_deepspeeds = {
        "is_in_checkpoint",
        "pin_memory",
        "require_backward_grad_sync",
        "partition",
        "comms_dict",
        "enabled",
        "load",
    }
    not_deepspeeds |= {"zero_nvme_offload_optimizer"}  # only some releases ask it in a load of the model's file
    not_deepspeeds |= {"tensor_overrides"}  # an argument of `zero.Init`
    not_deepspeeds |= {"_apply_weight_conversions_to_state_dict", "rename_source_key"}  # transformers'
    replaced = {
        keyword.arg
        for folder in ("checkpoint", "training", "runtime", "zero3")
        for path in (ROOT / folder).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("replaced", "with_globals")
        for keyword in node.keywords
        if ast.unparse(node.args[0]) != "self" or keyword.arg not in our_own_names()
    }
    assert replaced - promised - not_deepspeeds == {None}


def step_that_updates_otherwise(self):
    self.zero_optimization_partition_gradients(self.enable_backward_allreduce)
    self._commit_decoupled_checkpoint()
    self._another_step()


def test_a_release_that_changes_the_inside_of_a_function_is_refused(monkeypatch):
    monkeypatch.setattr(step_that_updates_otherwise, "__module__", DeepSpeedEngine.__module__)
    monkeypatch.setattr(DeepSpeedEngine, "step", step_that_updates_otherwise)
    with pytest.raises(deepspeed_ext.DeepSpeedExtError, match=r"DeepSpeedEngine\.step does not use _take_model_step"):
        compat.check_deepspeed()
