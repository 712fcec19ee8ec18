"""`ops.flatten` and `ops.unflatten` on one thread, beside a plain copy and torch's own way to flatten."""

import time

import torch

from deepspeed_ext import ops
from deepspeed_ext.ops.kernels import kernels_for

from .measuring import DEVICE, ON_GPU, finish_device_work, interleaved, report, save

ROWS = 2
LAYER = [512 * 512] * 4 + [1376 * 512] * 3 + [512] * 2
SIZES = {
    "transformer": ([4096 * 512] * 2 + LAYER * 8) * (8 if ON_GPU else 1),  # larger than a GPU's cache
    "448 x 8192": [8192] * 448,
    "2000 x 257": [257] * 2000,
}


def measure(sizes: list[int], source: torch.dtype, target: torch.dtype) -> dict[str, dict[str, float]]:
    tensors = [torch.randn(size, device=DEVICE).to(source) for size in sizes]
    out = torch.empty(ROWS * sum(-(-size // ROWS) for size in sizes), dtype=target, device=DEVICE)
    plain_source, plain_target = torch.ones_like(out), torch.empty_like(out)

    def with_torch() -> None:
        torch._chunk_cat(tensors, 0, ROWS, out=out.view(ROWS, -1))
        out.div_(ROWS)

    runs = {
        "flatten": lambda: ops.flatten(tensors, out, ROWS, 1 / ROWS),
        "unflatten": lambda: ops.unflatten(plain_source[: sum(sizes)], tensors),
        "plain copy": lambda: plain_target.copy_(plain_source),
        "_chunk_cat + div_": with_torch,
    }
    rows = interleaved(runs, rounds=60)
    bytes_moved = (source.itemsize + target.itemsize) / (2 * target.itemsize)  # relative to the plain copy
    for name in ("flatten", "unflatten"):
        rows[name]["share_of_copy_bandwidth"] = bytes_moved * rows["plain copy"]["median_ms"] / rows[name]["median_ms"]
        if ON_GPU:
            rows[name]["host_us"] = host_time(runs[name])
    rows["flatten"]["times_torch"] = rows["_chunk_cat + div_"]["median_ms"] / rows["flatten"]["median_ms"]
    return rows


def host_time(run, calls: int = 20) -> float:
    finish_device_work()
    start = time.perf_counter()
    for _ in range(calls):
        run()
    return (time.perf_counter() - start) / calls * 1e6


def main() -> None:
    torch.set_num_threads(1)
    kernels_for(DEVICE, "native")
    cases = {name: (sizes, torch.float32, torch.float32) for name, sizes in SIZES.items()}
    cases["transformer, bf16 to fp32"] = (SIZES["transformer"], torch.bfloat16, torch.float32)
    results = {name: measure(*case) for name, case in cases.items()}
    for name, rows in results.items():
        report(f"Kernels: {name}", rows)
    save(results)


if __name__ == "__main__":
    main()
