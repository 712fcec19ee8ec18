"""Trains on the samples whose gradients agree best with a validation gradient."""

import torch
from toy import accuracy, losses, points, say, zero3_engine


def scores(engine, candidates, validation) -> torch.Tensor:
    """A small SGD step on a sample lowers the validation loss in proportion to its score."""
    trainable = [param for param in engine.module.parameters() if param.requires_grad]  # "*" has frozen ones too
    with engine.probe(trainable) as target:
        engine.backward(losses(engine, *validation).mean())
    with engine.probe(), engine.per_sample(against=target.grads) as samples:
        engine.backward(losses(engine, *candidates).sum())
    return samples.dot()


def train(select: bool) -> float:
    engine = zero3_engine()
    validation = points(16, 98, engine.device)
    for step in range(8):
        inputs, labels = points(64, step, engine.device)
        labels[torch.arange(64) % 4 > 0] = 0  # most labels say nothing
        chosen = scores(engine, (inputs, labels), validation).topk(16).indices if select else slice(16)
        engine.backward(losses(engine, inputs[chosen], labels[chosen]).mean())
        engine.step()
    return accuracy(engine)


def main() -> tuple[float, float]:
    blind, selected = train(select=False), train(select=True)
    say(f"Accuracy: {blind:.0%} with the data as it comes, {selected:.0%} with selection.")
    return blind, selected


if __name__ == "__main__":
    main()
