"""Compares `deepspeed-ext plan` with the simulated device's peak: plan_check.py FIRST_SEED DRAWS [RANKS...]

Each seed draws a small model and a set-up. Real ranks train it on random tokens, in an ordinary loop.
"""

import contextlib
import gc
import io
import json
import multiprocessing
import os
import random
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed  # noqa: F401  (once, for all the plans' processes)
import peft
import torch
import transformers
from launching import ROOT, run

import deepspeed_ext
from deepspeed_ext import cli

TOLERANCE = 0.05
LINEAR = torch.nn.functional.linear
OFFLOADS = ["offload_optimizer", "offload_param"]
ZERO = [(0, 0), (1, 0), (2, 0), (3, 0), (2, 1), (3, 2), (3, 0), (1, 1), (3, 1)]  # the stage, and how much is offloaded


def draw(seed):
    choice = random.Random(seed).choice
    family, width = choice(["llama", "llama", "qwen3", "gpt2", "mixtral", "qwen3_moe"]), choice([64, 128, 192])
    sizes = {"hidden_size": width, "num_hidden_layers": choice([2, 3, 5]), "num_attention_heads": 4}
    sizes |= {"vocab_size": choice([500, 3000]), "tie_word_embeddings": choice([False, True])}
    if family == "gpt2":
        sizes |= {"attn_pdrop": 0.0}
    else:
        sizes |= {"intermediate_size": 3 * width, "num_key_value_heads": choice([2, 4]), "head_dim": width // 4}
    if has_experts := family in ("mixtral", "qwen3_moe"):
        sizes |= {
            "num_local_experts" if family == "mixtral" else "num_experts": choice([4, 8]),
            "num_experts_per_tok": 2,
        }
        sizes |= {"moe_intermediate_size": width} if family == "qwen3_moe" else {}
    stage, offloads = ZERO[seed % len(ZERO)]
    zero = {"stage": stage} | {key: {"device": "cpu", "pin_memory": True} for key in OFFLOADS[:offloads]}
    zero |= {"reduce_bucket_size": choice([width**2, 200_000, 500_000_000])}
    zero |= {"stage3_param_persistence_threshold": 10 * width, "stage3_prefetch_bucket_size": choice([10_000, 500_000])}
    zero |= dict.fromkeys(["stage3_max_live_parameters", "stage3_max_reuse_distance"], choice([100_000, 10**9]))
    precision = "bf16" if has_experts else choice(["bf16", "bf16", "fp16", None])
    config = {"train_micro_batch_size_per_gpu": choice([1, 2]), "gradient_accumulation_steps": choice([1, 3])}
    config |= {"zero_optimization": zero, "zero_force_ds_cpu_optimizer": False, "gradient_clipping": 1.0}
    config |= {precision: {"enabled": True}} if precision else {}
    config.get("fp16", {}).update(initial_scale_power=6)
    options = {
        "tokens": choice([32, 128, 384]),
        "lora": choice([None, None, 8]),
        "checkpointing": choice([False, True]),
    }
    return transformers.AutoConfig.for_model(family, **sizes), config, options


def describe(seed):
    model, config, options = draw(seed)
    zero = config["zero_optimization"]
    words = [model.model_type, f"z{zero['stage']}", *(key for key in ("bf16", "fp16") if key in config)]
    words += [key for key in OFFLOADS if key in zero] + [key for key in ("lora", "checkpointing") if options[key]]
    return " ".join([*words, f"{config['gradient_accumulation_steps']} x {options['tokens']} tokens"])


def measured(seed):
    """On a rank of the simulated device."""
    model_config, config, options = draw(seed)
    torch.nn.functional.linear = LINEAR  # as in a new process: DeepSpeed's own outlasts an engine at stage 3
    gc.collect()
    before = torch.accelerator.memory_allocated()
    torch.manual_seed(seed)
    dtype = torch.bfloat16 if "bf16" in config else torch.half if "fp16" in config else torch.float
    model = transformers.AutoModelForCausalLM.from_config(model_config, dtype=dtype).train()
    if options["checkpointing"]:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if options["lora"]:
        model = peft.get_peft_model(model, peft.LoraConfig(r=options["lora"], target_modules="all-linear"))
    optimizer = torch.optim.AdamW([param for param in model.parameters() if param.requires_grad], lr=1e-4)
    engine = deepspeed_ext.initialize(model=model, optimizer=optimizer, config=config)[0]
    gc.collect()
    torch.accelerator.reset_peak_memory_stats()
    rows, data = config["train_micro_batch_size_per_gpu"], torch.Generator().manual_seed(torch.distributed.get_rank())
    for _ in range(4 * config["gradient_accumulation_steps"]):
        ids = torch.randint(model_config.vocab_size, (rows, options["tokens"] // rows), generator=data).to(
            engine.device
        )
        engine.backward(engine(input_ids=ids, labels=ids, use_cache=False).loss)
        engine.step()
    peak = torch.accelerator.max_memory_allocated() - before
    assert engine.global_steps == 4 and not engine.skipped_steps
    engine.destroy()
    return peak


def one_kernel(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False):
    """A GPU's attention keeps no scores. The simulated device's would."""
    attend = torch._scaled_dot_product_flash_attention_for_cpu
    return attend(query, key, value, dropout_p, is_causal, attn_mask=attn_mask, scale=scale)[0]


def predicted(seed, ranks, folder):
    model, config, options = draw(seed)
    model.save_pretrained(folder)
    (folder / "ds.json").write_text(json.dumps(config))
    flags = [f"--{key}" if value is True else f"--{key}={value}" for key, value in options.items() if value]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert cli.main(["plan", str(folder), f"--config={folder}/ds.json", f"--gpus={ranks}", "--json", *flags]) == 0
    figures = json.loads(output.getvalue())
    assert not figures["notes"], figures["notes"]
    return figures["device"]["peak"]


def compare(first, draws, *sizes):
    worst, sizes = 0.0, sizes or (1, 2, 4)
    for turn, ranks in enumerate(sizes):
        seeds = range(first + draws * turn // len(sizes), first + draws * (turn + 1) // len(sizes))
        with tempfile.TemporaryDirectory() as name:
            launch = [sys.executable, ROOT / "scripts/launch", ranks, "--module", "simulated", __file__]
            run([*launch, "measure", name, *seeds], PYTHONPATH=f"{ROOT}:{ROOT / 'tests'}")
            peaks = zip(*(json.loads(file.read_text()) for file in Path(name).iterdir()), strict=True)
            for seed, peak in zip(seeds, map(max, peaks), strict=True):
                with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
                    plan = process.submit(predicted, seed, ranks, Path(name)).result()
                worst = max(worst, error := plan / peak - 1, key=abs)
                print(f"{seed:5} {ranks} ranks {peak:10,} {plan:10,} {error:+7.2%}  {describe(seed)}", flush=True)
    print(f"The worst of {draws} is {worst:+.2%}.")
    return abs(worst) <= TOLERANCE


if __name__ == "__main__":
    if sys.argv[1] == "measure":
        torch.nn.functional.scaled_dot_product_attention = one_kernel
        histc = torch.histc  # CUDA's takes integers
        torch.histc = lambda values, **bins: histc(values.float(), **bins).to(values.dtype)
        own = [measured(int(seed)) for seed in sys.argv[3:]]
        (Path(sys.argv[2]) / f"{torch.distributed.get_rank()}.json").write_text(json.dumps(own))
    else:
        sys.exit(not compare(*map(int, sys.argv[1:])))
