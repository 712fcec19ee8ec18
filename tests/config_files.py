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


def for_trainer(stage, **zero):
    """As users of Hugging Face's Trainer write it, with all that it can fill in left to it."""
    sizes = ["reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold"]
    batches = ["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"]
    schedule = ["warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"]
    return {
        **dict.fromkeys([*batches, "gradient_clipping"], "auto"),
        "fp16": {"enabled": "auto", "loss_scale": 0, "initial_scale_power": 32, "loss_scale_window": 1000},
        "bf16": {"enabled": "auto"},
        "optimizer": {"type": "AdamW", "params": dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto")},
        "scheduler": {"type": "WarmupDecayLR", "params": dict.fromkeys(schedule, "auto")},
        "zero_optimization": {"stage": stage, "overlap_comm": True, **dict.fromkeys(sizes, "auto"), **zero},
        "steps_per_print": 2000,
    }
