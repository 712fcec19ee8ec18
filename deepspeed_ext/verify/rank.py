"""One rank's part in `verify`, from joining the others to the exit status."""

import datetime
import os
import traceback

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator

from . import CANNOT_RUN, MISMATCH, report
from .check import CannotRun, check
from .config import DEFAULTS, Config, Machine, adapt
from .model import ROWS, Size

_TIMEOUT = datetime.timedelta(minutes=5)  # a rank may have to wait while another host compiles


def run(config: Config | None) -> int:
    deepspeed.init_distributed(timeout=_TIMEOUT)
    accelerator = get_accelerator()
    accelerator.set_device(int(os.environ["LOCAL_RANK"]))
    device = torch.device(accelerator.current_device_name())
    torch.set_float32_matmul_precision("highest")
    size, lines, agrees = Size.for_device(device), report.installation(device), True
    runs = [adapt(original, this_machine(size)) for original in (DEFAULTS if config is None else [config])]
    try:
        for adapted, left_out in runs:
            lines += report.setting(adapted, left_out)
            _say(f"Checking {report.title(adapted)}. The first run on a machine also compiles kernels.")
            result = check(adapted, size, device)
            lines += report.findings(result)
            agrees &= result.agrees
    except Exception as error:
        # Any rank may be the only one to fail, so each speaks for itself, and none waits for the others.
        if isinstance(error, CannotRun):
            status, verdict = CANNOT_RUN, f"NOT CHECKED: this config cannot run here. {error}"
        else:
            status, verdict = MISMATCH, f"FAILED on rank {dist.get_rank()}:\n{traceback.format_exc().rstrip()}"
        print(report.block(lines, verdict) if dist.get_rank() == 0 else verdict, flush=True)
        return status
    _say(report.block(lines, "PASSED" if agrees else "FAILED: see the rows that say MISMATCH."))
    dist.barrier()  # a launcher ends all ranks once one has failed
    dist.destroy_process_group()
    return 0 if agrees else MISMATCH


def this_machine(size: Size) -> Machine:
    accelerator = get_accelerator()
    has_bf16, has_fp16 = bool(accelerator.is_bf16_supported()), bool(accelerator.is_fp16_supported())
    return Machine(dist.get_world_size(), ROWS, size.width, has_bf16, has_fp16)


def _say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)
