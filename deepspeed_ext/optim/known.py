"""The optimizers that are known to treat each element by itself, and those of them that our kernel can stand for."""

import inspect
from typing import Any

import torch

from .._torch import is_schedulers_wrapper
from ..ops.adam import AdamOptions

# By the package that defines their `step`. A subclass counts if it overrides nothing but its constructor.
_ELEMENTWISE = {
    "torch": "ASGD Adadelta Adagrad Adam AdamW Adamax NAdam RAdam RMSprop Rprop SGD SparseAdam",
    "deepspeed": "FusedAdam DeepSpeedCPUAdam FusedLion DeepSpeedCPULion DeepSpeedCPUAdagrad",
    "apex": "FusedAdam FusedAdagrad FusedSGD",
    "schedulefree": "AdamWScheduleFree RAdamScheduleFree SGDScheduleFree",
    "lion_pytorch": "Lion",
    "transformers": "AdamW",
    "bitsandbytes": " ".join(
        f"{paged}{name}{bits}"
        for name in ("Adagrad", "Adam", "AdamW", "AdEMAMix", "Lion", "RMSprop", "SGD")
        for paged in ("", "Paged")
        for bits in ("", "8bit", "32bit")
    ),
}
_NORMS_OF_BITSANDBYTES = {"percentile_clipping": 100, "max_unorm": 0.0}  # and the values that turn them off
_ADAMS = {
    ("torch", "Adam"),
    ("torch", "AdamW"),
    ("deepspeed", "FusedAdam"),
    ("deepspeed", "DeepSpeedCPUAdam"),
    ("apex", "FusedAdam"),
}


def identify(optimizer: Any) -> tuple[str, str] | None:
    """The package and the name of the known class that the optimizer behaves as."""
    if "step" in vars(optimizer) and not is_schedulers_wrapper(optimizer.step):
        return None
    for kind in type(optimizer).__mro__:
        package = kind.__module__.partition(".")[0]
        if kind.__name__ in _ELEMENTWISE.get(package, "").split():
            return package, kind.__name__
        if _overrides_a_method(kind):
            break
    return None


def is_elementwise(optimizer: Any) -> bool:
    if quantizes(optimizer):
        return all(getattr(optimizer.args, name, off) == off for name, off in _NORMS_OF_BITSANDBYTES.items())
    return identify(optimizer) is not None


def quantizes(optimizer: Any) -> bool:
    """Whether its state has a form of its own for each tensor that it steps."""
    return (identify(optimizer) or ("",))[0] == "bitsandbytes"


class Adam:
    """Reads one of the Adams for the kernel. They differ in their names for options, and in how they count steps."""

    def __init__(self, optimizer: Any, package: str) -> None:
        self._optimizer, self._package = optimizer, package
        self.counts_in_tensors = package == "torch"

    @staticmethod
    def of(optimizer: Any) -> "Adam | None":
        if (identity := identify(optimizer)) is None or identity not in _ADAMS:
            return None
        adam = Adam(optimizer, identity[0])
        is_plain = not (getattr(optimizer, "master_weights", False) or getattr(optimizer, "capturable", False))
        return adam if is_plain and all(map(adam.can_step, optimizer.param_groups)) else None

    @staticmethod
    def can_step(group: dict[str, Any]) -> bool:
        return not group.get("amsgrad") and not group.get("differentiable")

    def options(self, group: dict[str, Any]) -> AdamOptions:
        numbers = group["lr"], *group["betas"], group["eps"], group["weight_decay"]
        if self._package == "torch":
            flags = group["decoupled_weight_decay"], group["maximize"], True
        else:
            flags = self._optimizer.adam_w_mode, False, group["bias_correction"]
        return AdamOptions(*map(float, numbers), *map(bool, flags))  # type: ignore[arg-type]

    def note_step(self) -> None:
        """Apex's counts in its groups, where a checkpoint must have the count."""
        for group in self._optimizer.param_groups if self._package == "apex" else ():
            group["step"] = group.get("step", 0) + 1


def _overrides_a_method(kind: type) -> bool:
    """torch gives a class a `step` of its own that only runs the hooks around the inherited one."""
    methods = {name: value for name, value in vars(kind).items() if callable(value) and name != "__init__"}
    inherited = getattr(super(kind, kind), "step", None)
    if "step" in methods and inherited and inspect.unwrap(methods["step"]) is inspect.unwrap(inherited):
        del methods["step"]
    return bool(methods) and kind is not torch.optim.Optimizer
