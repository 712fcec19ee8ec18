"""Chooses between the native kernels and the torch reference."""

import functools
import importlib.util
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.autograd.graph import increment_version

from ..errors import KernelError
from ..log import warn
from . import adam, build, fallback, reference, self_check
from .rebind import IN_PYTHON, Rebinding

NATIVE_DTYPES = frozenset({torch.float32, torch.bfloat16, torch.float16})
_ON_LISTS = ("flatten", "unflatten", "transfer", "measure")


@dataclass(frozen=True)
class Kernels:
    """One implementation of the operators in `reference` and `adam`."""

    native: bool
    flatten: Callable[..., None]
    unflatten: Callable[..., None]
    transfer: Callable[..., None]
    measure: Callable[..., None]
    adam: Callable[..., None]
    take_written: Callable[..., None]
    increment_version: Callable[..., None] = increment_version
    rebinding: Rebinding = IN_PYTHON

    @classmethod
    def in_torch(cls, module: Any) -> "Kernels":
        on_lists = {name: getattr(module, name) for name in _ON_LISTS}
        return cls(False, adam=adam.adam, take_written=adam.take_written, **on_lists)

    @classmethod
    def loaded(cls) -> "Kernels":
        """Of the library that torch has loaded."""
        operators: dict[str, Any] = {name: _native(name) for name in (*_ON_LISTS, "take_written")}
        operators["increment_version"] = _shortcut("increment_version", increment_version)
        rebinding = Rebinding(*itertools.starmap(_shortcut, IN_PYTHON._asdict().items()))
        return cls(True, adam=functools.partial(_native_adam, _native("adam")), rebinding=rebinding, **operators)

    def __str__(self) -> str:
        return "native" if self.native else "torch"

    def squares(self, tensors: list[torch.Tensor], device: torch.device) -> torch.Tensor:
        """Each tensor's sum of squares, in float64."""
        out = torch.zeros(len(tensors), dtype=torch.float64, device=device)
        self.measure(tensors, out)
        return out


TORCH_KERNELS, TORCH_DEVICE_KERNELS = Kernels.in_torch(reference), Kernels.in_torch(fallback)


def _native(name: str) -> Callable[..., None]:
    return _shortcut(name, getattr(torch.ops.deepspeed_ext, name).default)


def _shortcut(name: str, operator: Callable[..., Any]) -> Callable[..., Any]:
    """Plain tensors skip the dispatcher, if csrc/python.cpp was built."""
    library = next(Path(path) for path in torch.ops.loaded_libraries if Path(path).name == build.LIBRARY)
    spec = importlib.util.spec_from_file_location(library.stem, library)
    assert spec is not None
    try:
        module = importlib.util.module_from_spec(spec)
    except ImportError:
        return operator
    return module.bind(name, operator, torch.Tensor, torch.nn.Parameter, torch.empty(0, device="cpu"))


def _native_adam(
    operator: Callable[..., None], table: torch.Tensor, steps: torch.Tensor, *others: Any, take_written: bool = True
) -> None:
    """Takes the arguments of `adam.adam`."""
    *lists, factor, options = others
    factors = (1.0, factor) if isinstance(factor, torch.Tensor) else (factor, None)
    with torch.no_grad():
        operator(table, steps.double(), *lists, *factors, *options, take_written)


def kernels_for(device: torch.device, wanted: str | None = None) -> Kernels:
    """The kernels for `device`, under the config's `kernels` value."""
    in_torch = TORCH_KERNELS if device.type == "cpu" else TORCH_DEVICE_KERNELS
    if wanted == "torch":
        return in_torch
    found = native_kernels(device)
    if isinstance(found, Kernels):
        return found
    if wanted == "native":
        raise KernelError(f'"kernels": "native" cannot be honoured on {device.type}: {found}')
    _warn_of_fallback(device.type, found)
    return in_torch


@functools.cache
def native_kernels(device: torch.device) -> Kernels | str:
    """The native kernels once they have passed their self-check on `device`, or the reason why not."""
    problem = _load().get(device.type, "there are kernels for CPU and CUDA only.")
    if problem is not None:
        return problem
    kernels = Kernels.loaded()
    try:
        with torch.no_grad():
            problem = self_check.find_difference(kernels, device)
    except RuntimeError as error:
        problem = str(error)
    return kernels if problem is None else f'the self-check failed ({problem}). Set "kernels": "torch".'


@functools.cache
def _warn_of_fallback(device_type: str, reason: str) -> None:
    warn(f"using slower torch operations in place of the native kernels on {device_type}: {reason}")


@functools.cache
def _load() -> dict[str, str | None]:
    """Load one library per process; return, by device type, why it does not serve that type."""
    cuda_problem: str | None = "this build of torch sees no NVIDIA GPU."
    if torch.version.cuda and torch.cuda.is_available():
        capabilities = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
        cuda_problem = _try_load(sorted({10 * major + minor for major, minor in capabilities}))
    return {"cuda": cuda_problem, "cpu": _try_load([]) if cuda_problem else None}


def _try_load(cuda_architectures: list[int]) -> str | None:
    try:
        torch.ops.load_library(str(build.build(cuda_architectures)))
    except (KernelError, OSError) as error:
        return str(error)
    return None
