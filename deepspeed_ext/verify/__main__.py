"""`deepspeed --module deepspeed_ext.verify`, and the same under any other launcher."""

import sys

from ..cli import main

sys.exit(main(["verify", *sys.argv[1:]]))
