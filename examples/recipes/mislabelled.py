"""Finds mislabelled samples: once a model has learned the task, they have the largest gradients."""

import torch
from toy import CLASSES, losses, points, say, zero3_engine


def gradient_norms(engine, inputs: torch.Tensor, labels: torch.Tensor, batch_size: int = 16) -> torch.Tensor:
    """In a probe, so training does not notice."""
    with engine.probe(), engine.per_sample() as samples:
        for batch in zip(inputs.split(batch_size), labels.split(batch_size), strict=True):
            engine.backward(losses(engine, *batch).sum())
    return samples.global_norm()


def main() -> list[int]:
    engine = zero3_engine()
    inputs, labels = points(64, 0, engine.device)
    labels[[7, 30, 51]] = (labels[[7, 30, 51]] + 1) % CLASSES
    for _ in range(15):
        engine.backward(losses(engine, inputs, labels).mean())
        engine.step()
    suspects = sorted(gradient_norms(engine, inputs, labels).topk(3).indices.tolist())
    say(f"Rows 7, 30 and 51 were mislabelled. The largest gradients are those of rows {suspects}.")
    return suspects


if __name__ == "__main__":
    main()
