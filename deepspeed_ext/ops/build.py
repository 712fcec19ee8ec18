"""Compiles csrc/ with ninja, once per machine and set of inputs."""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from pathlib import Path

import filelock
import ninja
import torch

from ..errors import KernelError

LIBRARY = "libdeepspeed_ext.so"
_OPTIONAL = "python.o"  # left empty where it does not compile, as without Python's headers
_TORCH = Path(torch.__file__).parent
_STABLE_ABI = "-DTORCH_TARGET_VERSION=0x020a000000000000"
_COMMON_FLAGS = ["-std=c++17", "-O3", _STABLE_ABI, f"-I{_TORCH / 'include'}"]


def source_folder() -> Path:
    package = Path(__file__).parent.parent
    return package / "csrc" if (package / "csrc").is_dir() else package.parent / "csrc"


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "torch_extensions"
    return Path(os.environ.get("TORCH_EXTENSIONS_DIR") or default) / "deepspeed_ext"


def find_nvcc() -> str:
    homes = filter(None, [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")])
    for candidate in [*(f"{home}/bin/nvcc" for home in homes), "nvcc", "/usr/local/cuda/bin/nvcc", *_nvccs_of_pip()]:
        if found := shutil.which(candidate):
            return found
    raise KernelError("nvcc was not found. Install the CUDA toolkit, 12.1 or newer, or set CUDA_HOME.")


def _nvccs_of_pip() -> list[str]:
    """Those of torch's own major version of CUDA come first."""
    found = [str(path) for folder in sys.path for path in Path(folder).glob("nvidia/cu*/bin/nvcc")]
    return sorted(found, key=lambda path: f"/cu{str(torch.version.cuda).partition('.')[0]}/" not in path)


def cuda_flags(architectures: Sequence[int]) -> list[str]:
    targets = [f"-gencode=arch=compute_{number},code=sm_{number}" for number in architectures]
    return [*_COMMON_FLAGS, "--expt-relaxed-constexpr", "-Xcompiler=-fPIC", *targets]


def build(
    cuda_architectures: Sequence[int] = (), cpu_launcher: Path | None = None, extra_flags: Sequence[str] = ()
) -> Path:
    """Return the shared library, building it unless the cache has it."""
    recipe = _recipe(cuda_architectures, cpu_launcher or source_folder() / "cpu.cpp", extra_flags)
    digest = hashlib.sha256(
        f"{recipe}{torch.__version__}{sys.version}{platform.machine()}{platform.libc_ver()}".encode()
    )
    for source in sorted({*source_folder().glob("*.*"), *filter(None, [cpu_launcher])}):
        digest.update(source.read_bytes())
    folder = cache_folder() / digest.hexdigest()[:16]
    library = folder / LIBRARY
    try:
        if not library.exists():
            folder.mkdir(parents=True, exist_ok=True)
            # The kernel drops this lock when its holder dies, so a killed build blocks nobody.
            with filelock.FileLock(folder / "lock"):
                if not library.exists():
                    _run_ninja(recipe, library)
    except (OSError, NotImplementedError) as error:
        raise KernelError(
            f"cannot build in {folder}: {error}. Set TORCH_EXTENSIONS_DIR to a writable local folder."
        ) from error
    return library


def _run_ninja(recipe: str, library: Path) -> None:
    # A folder of its own, because the compilers of a killed build may still be writing to theirs.
    with tempfile.TemporaryDirectory(dir=library.parent, prefix="work-") as work:
        Path(work, "build.ninja").write_text(recipe)
        program = shutil.which("ninja", path=ninja.BIN_DIR) or "ninja"
        result = subprocess.run([program], cwd=work, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        if result.returncode:
            raise KernelError(f"the build failed. Check the compiler that CXX names.\n{result.stdout[-2000:]}")
        os.replace(Path(work, LIBRARY), library)


def _host_compiler(command: list[str]) -> str:
    """nvcc takes one program, where `CXX` may also name a launcher such as ccache, and flags."""
    return [word for word in command if not word.startswith("-") and shutil.which(word)][-1]


def _recipe(cuda_architectures: Sequence[int], cpu_launcher: Path, extra_flags: Sequence[str]) -> str:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if not shutil.which(compiler[0]):
        raise KernelError(f"the C++ compiler {compiler[0]!r} was not found. Install g++ or set CXX.")
    sources = source_folder()
    flags = [*_COMMON_FLAGS, f"-I{sources}", "-fPIC", "-ffp-contract=off", "-fno-math-errno", "-Wno-psabi"]
    if torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512"):
        flags += ["-mavx2", "-mf16c", "-mfma"]
    libraries = [f"-L{_TORCH / 'lib'}", "-ltorch_cpu", "-lc10"]
    linker = [*compiler, *extra_flags]
    commands = {}
    if cuda_architectures:
        flags += ["-DDSX_WITH_CUDA", "-DUSE_CUDA"]
        libraries.append("-ltorch_cuda")
        linker = [nvcc := find_nvcc(), *(["-ccbin", _host_compiler(compiler)] if os.environ.get("CXX") else [])]
        libraries.append(f"-L{Path(nvcc).resolve().parents[1] / 'lib'}")  # where pip puts the runtime library
        commands["cuda.o"] = [*linker, *cuda_flags(cuda_architectures), "-c", str(sources / "cuda.cu")]
    for source in (sources / "ops.cpp", sources / "operators.cpp", cpu_launcher):
        commands[f"{source.stem}.o"] = [*compiler, *flags, *extra_flags, "-c", str(source)]
    # torch's own structs differ without NDEBUG.
    unstable = [
        f"-I{sysconfig.get_path('include')}",
        "-std=c++20",
        "-O2",
        "-DNDEBUG",
        "-c",
        str(sources / "python.cpp"),
    ]
    commands[_OPTIONAL] = [*compiler, *(flag for flag in flags if flag != _STABLE_ABI), *extra_flags, *unstable]
    objects = list(commands)
    shared = ["-dynamiclib", "-undefined", "dynamic_lookup"] if sys.platform == "darwin" else ["-shared"]
    commands[LIBRARY] = [*linker, *shared, *objects, *libraries]

    lines = ["rule run", "  command = $line -o $out"]
    for name, command in commands.items():
        line = shlex.join(command)
        if name == _OPTIONAL:
            line += f" -o {name} || {shlex.join([*compiler, '-fPIC', '-c', '-x', 'c++', os.devnull])}"
        lines.append(f"build {name}: run {' '.join(objects) if name == LIBRARY else ''}")
        lines.append(f"  line = {line.replace('$', '$$')}")
    return "\n".join(lines) + "\n"
