"""What can be known of the CUDA kernels on a machine with no GPU."""

import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import pytest

from deepspeed_ext.errors import KernelError
from deepspeed_ext.ops import build


def run_ops_tests(variant, **environment):
    command = [sys.executable, "-m", "pytest", "-q", "-m", "not gpu", "-k", "not beyond_32_bits"]
    command += [str(Path(__file__).with_name(name)) for name in ("test_ops.py", "test_adam.py")]
    result = subprocess.run(
        command, env={**os.environ, "KERNEL_VARIANT": variant, **environment}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    assert int(re.search(r"(\d+) passed", result.stdout)[1]) > 100


@pytest.mark.slow
def test_emulated_grid_under_address_sanitizer():
    runtimes = [
        subprocess.check_output(["c++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    run_ops_tests("emulated-grid", LD_PRELOAD=" ".join(runtimes), ASAN_OPTIONS="detect_leaks=0")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the usual build is the portable one here")
@pytest.mark.slow
def test_cpu_kernels_without_avx2():
    run_ops_tests("portable")


def test_pips_nvcc_is_found_and_gets_the_compiler_that_cxx_names(tmp_path, monkeypatch):
    (nvcc := tmp_path / "nvidia/cu13/bin/nvcc").parent.mkdir(parents=True)
    nvcc.touch(0o755)
    which = build.shutil.which
    monkeypatch.delenv("CUDA_HOME", raising=False)
    monkeypatch.setattr(
        build.shutil, "which", lambda name: name == str(nvcc) and name if "nvcc" in name else which(name)
    )
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    monkeypatch.setenv("CXX", "env g++ -pipe")
    recipe = build._recipe([90], Path("cpu.cpp"), [])
    assert recipe.count(f"{nvcc} -ccbin g++ ") == 2 and f"-L{tmp_path}/nvidia/cu13/lib" in recipe


def test_planner_offsets_beyond_32_bits(tmp_path):
    source = tmp_path / "planner.cpp"
    source.write_text("""
        #include <cstdio>
        #include "grid.h"
        int main() {
          using namespace dsx;
          const int64_t chunk = int64_t{3} << 31;
          const Move move{2, 0, chunk + 5};
          const Segments segments{{nullptr, nullptr, 2 * chunk - 1, chunk, 0}};
          grid::for_each_launch(segments, 2, [&](auto& table, int blocks) {
            const Tile tile = grid::find_block(table, move, blocks - 1).tile;
            std::printf("%ld %ld %d %d", tile.source_offset, tile.target_offset, tile.count, tile.padding);
          });
        }""")
    includes = [f"-I{build.source_folder()}", *(flag for flag in build.cuda_flags([]) if flag.startswith("-I"))]
    subprocess.run(["c++", "-std=c++17", *includes, source, "-o", tmp_path / "planner"], check=True)
    end = 6 << 31
    assert subprocess.check_output([tmp_path / "planner"], text=True) == f"{end - 8192} {end + 5 - 8192} 8191 1"


@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.slow
def test_nvcc_compiles_without_spills_and_with_16_byte_accesses(architecture, tmp_path):
    try:
        nvcc = build.find_nvcc()
    except KernelError:
        if os.environ.get("CI"):
            raise
        pytest.skip("no nvcc: the CUDA kernels were not compiled")
    command = [nvcc, *build.cuda_flags([architecture]), "-Xptxas=-v", "--keep", "-c", build.source_folder() / "cuda.cu"]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    usage = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads", report)
    assert usage == [("0", "0", "0")] * len(usage) and len(usage) >= 27  # 9 moves, 3 measures, 12 steps, 3 takes

    wide = r"(\.nc)?\.(v4\.[fbu]32|v2\.[bu]64)"
    for kernel in (tmp_path / "cuda.ptx").read_text().split(".entry")[1:]:
        assert re.search(r"ld\.global" + wide, kernel)
        name = kernel.splitlines()[0]
        assert "measure_kernel" in name or re.search(r"st\.global" + wide, kernel)
        assert "step_kernel" in name or "fma.rn.f32" not in kernel
