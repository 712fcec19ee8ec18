"""What each engine does on the simulated device, and how long that would take on GPUs."""

import os
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "tests"))  # for the simulated device
os.environ["DS_ACCELERATOR"] = "cpu"  # before DeepSpeed is imported
