"""`deepspeed --module deepspeed_ext train.py ...` runs an unedited script with `deepspeed.initialize` patched."""

import os
import runpy
import sys

from . import patch

USAGE = "usage: deepspeed --module deepspeed_ext SCRIPT [ARGUMENTS ...]"


def main(arguments: list[str]) -> None:
    # The deepspeed launcher puts its flag first, and the script expects to get it.
    flags = arguments[:1] if arguments and arguments[0].startswith("--local_rank") else []
    if len(arguments) == len(flags) or arguments[len(flags)] in ("-h", "--help"):
        sys.exit(USAGE)
    script, *rest = arguments[len(flags) :]
    if not os.path.isfile(script):
        sys.exit(f"deepspeed_ext: there is no script {script!r}.\n{USAGE}")
    patch()
    sys.argv[:] = [script, *flags, *rest]
    sys.path[0] = os.path.dirname(os.path.realpath(script))
    runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    main(sys.argv[1:])
