"""`deepspeed --module deepspeed_ext train.py ...` runs an unedited script or module with our `initialize`."""

import importlib.util
import os
import runpy
import sys

from . import patch

USAGE = "usage: deepspeed --module deepspeed_ext SCRIPT|[-m] MODULE [ARGUMENTS ...]"


def main(arguments: list[str]) -> None:
    # The deepspeed launcher puts its flag first, and the script expects to get it.
    flags = arguments[:1] if arguments and arguments[0].startswith("--local_rank") else []
    is_module = arguments[len(flags) : len(flags) + 1] in (["-m"], ["--module"])
    program, *rest = arguments[len(flags) + is_module :] or ["--help"]
    if program in ("-h", "--help"):
        sys.exit(USAGE)
    patch()
    sys.argv[:] = [program, *flags, *rest]
    if os.path.isfile(program) and not is_module:
        sys.path[0] = os.path.dirname(os.path.realpath(program))
        runpy.run_path(program, run_name="__main__")
    elif (
        not program.endswith(".py")
        and program.partition(".")[0].isidentifier()
        and importlib.util.find_spec(program.partition(".")[0])
    ):
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    else:
        sys.exit(f"deepspeed_ext: there is no script or module {program!r}.\n{USAGE}")


if __name__ == "__main__":
    main(sys.argv[1:])
