"""The whole training step, beside stock DeepSpeed, FSDP2, DDP and no communication at all."""

import os

from .measuring import ON_GPU, report, save
from .trainers import Trainer, compare_steps, start

ENGINES = ["no communication", "DDP", "FSDP2", *(f"{who} {stage}" for stage in range(4) for who in ("stock", "ours"))]
CASES = {"dense": ("dense", 32, 11), "lora": ("lora", 32, 11), "dense, 512 tokens": ("dense", 512, 3)}


def main() -> None:
    start()
    results = {}
    for case, (kind, tokens, rounds) in CASES.items():
        if case not in os.environ.get("BENCH_CASES", "|".join(CASES)).split("|"):
            continue
        trainers = {name: Trainer(name, kind, tokens) for name in ENGINES}
        if not ON_GPU:  # shows how much of the gain comes from replacing gloo's collectives with sends
            trainers |= {f"ours {n}, no sends": Trainer(f"ours {n}", kind, tokens, sends=False) for n in (2, 3)}
        results[case] = compare_steps(trainers, rounds, title=case)
        report(f"Step: {case}", results[case])
    save(results)


if __name__ == "__main__":
    main()
