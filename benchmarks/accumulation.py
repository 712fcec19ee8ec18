"""Time and bytes per update with 4 and 16 accumulation steps, on the dense model."""

from .measuring import report, save
from .trainers import Trainer, compare_steps, start


def main() -> None:
    start()
    results = {}
    for stage in (2, 3):
        for gas, rounds in ((4, 3), (16, 2)):
            case = f"stage {stage}, {gas} micro-batches"
            trainers = {
                "stock": Trainer(f"stock {stage}", "dense", gas=gas),
                "ours": Trainer(f"ours {stage}", "dense", gas=gas),
                "ours, sync step": Trainer(f"ours {stage}", "dense", gas=gas, sync="step"),
            }
            results[case] = compare_steps(trainers, rounds, warmup=1, title=case)
            report(f"Accumulation: {case}", results[case])
    save(results)


if __name__ == "__main__":
    main()
