"""Compiles csrc/ once for each content and version of torch, and loads it."""

import hashlib
import importlib.util
import os
import shlex
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType

import filelock
import torch

SOURCES = Path(__file__).parent / "csrc"
TORCH = Path(torch.__file__).parent
COMPILER = shlex.split(os.environ.get("CXX") or "c++")
FLAGS = ["-std=c++20", "-O1", "-fPIC", "-fvisibility=hidden", "-DNDEBUG"]  # torch's structs differ without NDEBUG
INCLUDES = [f"-I{TORCH}/include", f"-I{sysconfig.get_path('include')}"]


def load() -> ModuleType:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "torch_extensions" / "simulated_device"
    cache.mkdir(parents=True, exist_ok=True)
    headers = b"".join(header.read_bytes() for header in sorted(SOURCES.glob("*.h")))
    objects = {source: cache / f"{_digest(headers + source.read_bytes())}.o" for source in SOURCES.glob("*.cpp")}
    library = cache / f"{_digest(repr(sorted(objects.values())).encode())}.so"
    if not library.exists():
        with filelock.FileLock(cache / "lock"), ThreadPoolExecutor(os.cpu_count()) as pool:
            for job in [pool.submit(_make, made, *FLAGS, *INCLUDES, "-c", source) for source, made in objects.items()]:
                job.result()
            libraries = [f"-L{TORCH}/lib", "-lc10", "-ltorch_cpu", "-ltorch_python"]
            _make(library, "-shared", *objects.values(), *libraries)
    spec = importlib.util.spec_from_file_location("simulator", library)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _digest(content: bytes) -> str:
    return hashlib.sha256(content + f"{torch.__version__} {sys.version} {FLAGS}".encode()).hexdigest()[:16]


def _make(target: Path, *arguments: object) -> None:
    if not target.exists():
        unfinished = target.with_suffix(f".{os.getpid()}")
        subprocess.run([*COMPILER, *map(str, arguments), "-o", unfinished], check=True)
        unfinished.replace(target)
