"""Runs `-m MODULE ...` or `SCRIPT ...` as Python would, with gloo as DeepSpeed's backend on any device."""

import os
import runpy
import sys

from deepspeed.accelerator import get_accelerator

if __name__ == "__main__":
    get_accelerator().communication_backend_name = lambda: "gloo"
    if sys.argv[1] == "-m":
        del sys.argv[:2]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        del sys.argv[0]
        sys.path.insert(0, os.path.dirname(os.path.abspath(sys.argv[0])))
        runpy.run_path(sys.argv[0], run_name="__main__")
