"""Reading gradients, beside a loop of `safe_get_full_grad` on stock DeepSpeed."""

import itertools

import torch
import transformers
from deepspeed.utils import safe_get_full_grad
from torch.nn.utils import clip_grad_norm_

import deepspeed_ext

from .measuring import DEVICE, interleaved, report, save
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
    rows = interleaved(runs, rounds=15, warmup=2, title=f"{kind}, stage {stage}")
    for name, baseline in (("grads.norms", "stock norms"), ("grads.items", "stock wholes")):
        rows[name]["times_stock"] = rows[baseline]["median_ms"] / rows[name]["median_ms"]
    stock.destroy()
    ours.destroy()
    return rows


def clipping(stage: int) -> dict[str, dict[str, float]]:
    """With "gather_on_use", on a Llama with 291 tensors. The limit is low enough that every call scales."""
    sizes = {"hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 32, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=4096, **sizes))
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": stage}}
    optimizer = torch.optim.AdamW(model.parameters())
    engine, *_ = deepspeed_ext.initialize(
        model=model, optimizer=optimizer, config=config | {"deepspeed_ext": {"gather_on_use": True}}
    )
    tokens, limits = torch.randint(4096, (1, 8), device=DEVICE), (0.9**power for power in itertools.count())
    engine.backward(engine(input_ids=tokens, labels=tokens).loss)
    params = list(model.parameters())
    runs = {"global_norm": engine.grads.global_norm, "clip_grad_norm_": lambda: clip_grad_norm_(params, next(limits))}
    rows = interleaved(runs, rounds=30)
    rows["clip_grad_norm_"]["times_global_norm"] = (
        rows["clip_grad_norm_"]["median_ms"] / rows["global_norm"]["median_ms"]
    )
    engine.destroy()
    return rows


def main() -> None:
    start()
    results = {}
    for kind in ("dense", "lora"):
        for stage in (2, 3):
            report(f"Reads: {kind}, stage {stage}", results.setdefault(f"{kind}, stage {stage}", measure(kind, stage)))
    for stage in (2, 3):
        report(f"Clipping: stage {stage}", results.setdefault(f"clipping, stage {stage}", clipping(stage)))
    save(results)


if __name__ == "__main__":
    main()
