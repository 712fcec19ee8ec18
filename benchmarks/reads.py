"""Reading gradients, beside a loop of `safe_get_full_grad` on stock DeepSpeed."""

from deepspeed.utils import safe_get_full_grad

from .measuring import interleaved, report, save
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


def main() -> None:
    start()
    results = {}
    for kind in ("dense", "lora"):
        for stage in (2, 3):
            report(f"Reads: {kind}, stage {stage}", results.setdefault(f"{kind}, stage {stage}", measure(kind, stage)))
    save(results)


if __name__ == "__main__":
    main()
