"""`deepspeed-ext doctor`: versions, and whether the kernels build and pass their self-check."""

import importlib
import importlib.metadata
import platform
from collections.abc import Iterator

from packaging.version import Version

from . import __version__

_OLDEST_TORCH = (2, 10)
_EXTRAS = {"hf": "transformers accelerate peft", "export": "safetensors", "plot": "matplotlib", "mpi": "mpi4py"}


def checks() -> Iterator[tuple[str, str, bool]]:
    """Yield what was checked, the finding, and whether all is well."""
    yield "deepspeed_ext", f"{__version__} on Python {platform.python_version()}", True
    try:
        import torch
    except Exception as error:
        yield "torch", f'cannot be imported ({error}). Reinstall it: pip install "torch>=2.10".', False
        return
    if Version(torch.__version__).release < _OLDEST_TORCH:
        yield "torch", f'{torch.__version__} is too old. Upgrade it: pip install "torch>=2.10".', False
        return
    yield "torch", f"{torch.__version__}, supported", True

    try:
        compat = importlib.import_module(".compat.names", __package__)
    except Exception as error:
        yield "deepspeed", f"{_version_of('deepspeed')}, not usable: {error}", False
    else:
        supported = f"{_version_of('deepspeed')}, supported ({compat.SUPPORTED})"
        yield "deepspeed", ". ".join(filter(None, [supported, compat.untested_release()])), True
    for extra, names in _EXTRAS.items():
        yield f"extra: {extra}", ", ".join(f"{name} {_version_of(name)}" for name in names.split()), True

    from .ops.kernels import Kernels, native_kernels

    for label, device_type in (("CPU kernels", "cpu"), ("CUDA kernels", "cuda")):
        if device_type == "cuda" and not torch.cuda.is_available():
            yield label, "not checked, because torch sees no GPU", True
        elif isinstance(found := native_kernels(torch.empty(0, device=device_type).device), Kernels):
            yield label, "built, and passed their self-check", True
        else:
            yield label, f"not usable, so slower torch operations stand in: {found}", False


def _version_of(name: str) -> str:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"
