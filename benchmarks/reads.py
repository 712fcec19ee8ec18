"""Reading gradients, beside a loop of `safe_get_full_grad` on stock DeepSpeed."""

import functools
import itertools
import time

import torch
import transformers
from deepspeed.utils import safe_get_full_grad
from torch.nn.utils import clip_grad_norm_

import deepspeed_ext

from .measuring import DEVICE, interleaved, quantiles, report, save, take_turns
from .trainers import Trainer, start


def measure(kind: str, stage: int) -> dict[str, dict[str, float]]:
    stock, ours = Trainer(f"stock {stage}", kind), Trainer(f"ours {stage}", kind)
    for trainer in (stock, ours):
        with trainer.active():
            trainer.engine.backward(trainer.loss())

    def consume(grads) -> None:
        for _ in grads:
            pass

    runs = {
        "stock norms": lambda: [safe_get_full_grad(param).norm().item() for param in stock.params],
        "stock wholes": lambda: consume(map(safe_get_full_grad, stock.params)),
        "grads.norms": ours.engine.grads.norms,
        "grads.items": lambda: consume(ours.engine.grads.items()),
    }
    rows = interleaved(runs, rounds=9, warmup=2, title=f"{kind}, stage {stage}")
    for name, baseline in (("grads.norms", "stock norms"), ("grads.items", "stock wholes")):
        rows[name]["times_stock"] = rows[baseline]["median_ms"] / rows[name]["median_ms"]
    stock.destroy()
    ours.destroy()
    return rows


def on_grad(stage: int, layers: int) -> dict[str, dict[str, float]]:
    """On a Llama with 9 tensors a layer. The limit is low enough that every call scales."""
    sizes = {"hidden_size": 128, "intermediate_size": 344, "num_hidden_layers": layers, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=4096, **sizes))
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": stage}}
    optimizer = torch.optim.AdamW(model.parameters())
    engine, *_ = deepspeed_ext.initialize(model=model, optimizer=optimizer, config=config)
    tokens, limits = torch.randint(4096, (1, 8), device=DEVICE), (0.9**power for power in itertools.count())
    engine.backward(engine(input_ids=tokens, labels=tokens).loss)
    params = list(model.parameters())
    runs = {
        "global_norm": engine.grads.global_norm,
        "grads.norms": engine.grads.norms,
        "clip_grad_norm_": lambda: clip_grad_norm_(params, next(limits)),
        "loop of norms": lambda: [param.grad.norm() for param in params],
    }

    def timed(run) -> float:
        engine.allreduce_gradients()  # which makes `.grad` forget the norms that it knows
        start = time.perf_counter()
        run()
        return time.perf_counter() - start

    times = take_turns({name: functools.partial(timed, run) for name, run in runs.items()}, 30, 2, times_itself=True)
    rows = {name: quantiles(seconds) for name, seconds in times.items()}
    for name, baseline in (("clip_grad_norm_", "global_norm"), ("loop of norms", "grads.norms")):
        rows[name]["times_ours"] = rows[name]["median_ms"] / rows[baseline]["median_ms"]
    engine.destroy()
    return rows


def main() -> None:
    start()
    results = {}
    for kind in ("dense", "lora"):
        for stage in (2, 3):
            report(f"Reads: {kind}, stage {stage}", results.setdefault(f"{kind}, stage {stage}", measure(kind, stage)))
    for stage, layers in itertools.product((2, 3), (32, 160)):
        report(title := f".grad, stage {stage}, {layers} layers", results.setdefault(title, on_grad(stage, layers)))
    save(results)


if __name__ == "__main__":
    main()
