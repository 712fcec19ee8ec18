"""Runs a script on the simulated device, and fails on any race: python -m simulated SCRIPT [ARGUMENT...]"""

import runpy
import sys
from pathlib import Path

from . import install, take_faults


def main() -> None:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    native = install()
    sys.argv = sys.argv[1:]
    sys.path.insert(0, str(Path(sys.argv[0]).resolve().parent))
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as end:
        if end.code:
            raise
    native.fill_in_all()
    if faults := take_faults():
        sys.exit("\n\n".join(["The simulated device found faults.", *faults]))


main()
