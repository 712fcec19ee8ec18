"""The processor time that an engine adds to a pass, as a multiple of the bare model's.

The model is a 32-layer Llama so narrow that its arithmetic is free. torch's fake process group stands for 8 ranks, and
its collectives do nothing. So what is timed is the Python and the launches that a GPU would wait for.
"""

import contextlib
import io
import logging
import operator
import os
import statistics
import sys
import time
from collections.abc import Callable

import deepspeed
import peft
import torch
import torch.distributed as dist
import transformers
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed import fake_pg  # noqa: F401  (registers the backend)

import deepspeed_ext

from .measuring import DEVICE, quantiles, report, save, take_turns

RANKS, HIDDEN, TOKENS = 8, 32, 4
SHRINK = (4096 // HIDDEN) ** 2  # of a weight, against Llama-8B's
ENGINES = ["bare", "DDP", "FSDP2", "stock 2", "ours 2", "stock 3", "ours 3"]
TORCH_LINEAR = torch.nn.functional.linear
ZERO = {  # Hugging Face's "auto", and DeepSpeed's defaults in proportion
    "reduce_bucket_size": HIDDEN**2,
    "stage3_prefetch_bucket_size": int(0.9 * HIDDEN**2),
    "stage3_param_persistence_threshold": 3 * HIDDEN,  # norms and most adapters, but no matrix
    "stage3_max_live_parameters": 10**9 // SHRINK,
    "stage3_max_reuse_distance": 10**9 // SHRINK,
}


class Contestant:
    def __init__(self, name: str, kind: str, layers: int = 32) -> None:
        torch.nn.functional.linear = TORCH_LINEAR
        torch.manual_seed(0)
        sizes = {"hidden_size": HIDDEN, "intermediate_size": 112, "num_hidden_layers": layers, "vocab_size": 1000}
        config = transformers.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=1, use_cache=False)
        model = transformers.LlamaForCausalLM(config).to(DEVICE)
        blocks = list(model.model.layers)
        if kind == "lora":
            model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear"))
        for block in blocks if kind == "inductor" else ():
            block.forward = torch.compile(block.forward)
        self.module = self.model = model
        self.backward, self.finish = torch.Tensor.backward, model.zero_grad
        if name == "DDP":
            self.model = torch.nn.parallel.DistributedDataParallel(model)
            self.model.register_comm_hook(None, noop_hook)  # it cannot read the fake group's results
        elif name == "FSDP2":
            for module in [*blocks, model]:
                fully_shard(module, mesh=init_device_mesh(DEVICE.type, (RANKS,)))
        elif name != "bare":
            config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": int(name[-1]), **ZERO}}
            optimizer = torch.optim.AdamW([param for param in model.parameters() if param.requires_grad], lr=0.0)
            package = deepspeed_ext if name.startswith("ours") else deepspeed
            self.model = engine = package.initialize(model=model, optimizer=optimizer, config=config)[0]
            self.backward, self.finish = engine.backward, engine.step
        self.linear = torch.nn.functional.linear  # ZeRO-3 replaces it for the whole process
        self.tokens = torch.randint(1000, (1, TOKENS), device=DEVICE)

    def train(self) -> float:
        torch.nn.functional.linear, start = self.linear, time.thread_time() if DEVICE.type == "cpu" else time.time()
        self.backward(self.model(input_ids=self.tokens, labels=self.tokens).loss)
        seconds = (time.thread_time() if DEVICE.type == "cpu" else time.time()) - start
        self.finish()
        return seconds

    def generate(self) -> float:
        torch.nn.functional.linear, start = self.linear, time.perf_counter()
        lengths = {"min_new_tokens": 32, "max_new_tokens": 32}
        self.module.generate(input_ids=self.tokens, **lengths, use_cache=True, pad_token_id=0, synced_gpus=False)
        return time.perf_counter() - start


def compare(runs: dict[str, Callable[[], float]], rounds: int, warmup: int) -> dict[str, dict[str, float]]:
    return against_the_first(take_turns(runs, rounds, warmup, times_itself=True))


def against_the_first(times: dict[str, list[float]]) -> dict[str, dict[str, float]]:
    """Each is compared with the first in the same round, because a machine's speed changes from second to second."""
    first = next(iter(times.values()))
    return {
        name: quantiles(seconds) | {"added": statistics.median(map(operator.truediv, seconds, first)) - 1}
        for name, seconds in times.items()
    }


def start() -> None:
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(RANKS), MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # the absent ranks' shards hold whatever was in memory
    dist.init_process_group("fake", rank=0, world_size=RANKS, store=dist.HashStore())
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # it would wait for the other ranks
    for name in ("DeepSpeed", "deepspeed_ext"):
        logging.getLogger(name).setLevel(logging.ERROR)


def main() -> None:
    start()
    results = {}
    for case in ("dense", "lora", "generate", "inductor"):
        if case not in os.environ.get("BENCH_CASES", case).split("|"):
            continue
        names = ENGINES if case in ("dense", "lora") else ["bare", "FSDP2", "stock 3", "ours 3"]
        with contextlib.redirect_stdout(io.StringIO()):
            field = {name: Contestant(name, case) for name in names}
        if case == "generate":
            results[case] = compare({name: each.generate for name, each in field.items()}, rounds=5, warmup=1)
        else:
            results[case] = compare({name: each.train for name, each in field.items()}, rounds=40, warmup=5)
        report(f"Host time: {case}", results[case])
    save(results)


if __name__ == "__main__":
    main()
