"""One config, and the ways in which people save it."""

import json
import re

CLEAN = {
    "train_micro_batch_size_per_gpu": 2,
    "gradient_accumulation_steps": 2,
    "gradient_clipping": 0.5,
    "prescale_gradients": False,
    "bf16": {"enabled": False},
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-05, "betas": [0.8, 0.9], "torch_adam": True}},
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 200},
    "csv_monitor": {"enabled": False, "job_name": "007"},
    "deepspeed_ext": {"sync": "step", "call_timeout": 30},
}
TEXT = json.dumps(CLEAN, indent=2)
SAVED_AS = {
    "BOM": TEXT.encode("utf-8-sig"),
    "UTF-16": TEXT.encode("utf-16"),
    "UTF-16 without a BOM": TEXT.encode("utf-16-be"),
    "CRLF": TEXT.replace("\n", "\r\n").encode(),
    "comments": ("# café\n/* ours */\n" + TEXT.replace(",\n", ", // why\r\n")).encode("cp1252"),
    "trailing comma": TEXT.replace("\n}", ",\n}").encode(),
    "quoted": re.sub(r"(?<= )([\d.e-]+|true|false)(?=,?\n)", r'"\1"', TEXT).encode(),
}
