import functools
import os
from pathlib import Path

import pytest
import torch

from deepspeed_ext.ops import build, kernels

# test_cuda_without_gpu.py runs test_ops.py and test_adam.py again on other builds of the same sources.
VARIANTS = {
    "emulated-grid": {
        "cpu_launcher": Path(__file__).with_name("emulated_grid.cpp"),
        "extra_flags": ["-O1", "-fsanitize=address,alignment", "-fno-sanitize-recover=all"],
    },
    "portable": {"extra_flags": ["-mno-avx2", "-mno-f16c", "-mno-fma", "-mno-avx"]},
}
if variant := os.environ.get("KERNEL_VARIANT"):
    build.build = functools.partial(build.build, **VARIANTS[variant])

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU: the CUDA kernels were not run")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, needs_gpu])])
def device(request):
    device = torch.empty(0, device=request.param).device
    assert kernels.kernels_for(device, "native").native
    return device
