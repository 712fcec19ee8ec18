"""GradCache (Gao et al., 2021): a contrastive loss over a large batch, with the activations of one chunk at a time."""

import torch
from toy import points, say, zero3_engine


def contrastive_loss(embeddings: torch.Tensor) -> torch.Tensor:
    """The batch's first half is paired with its second."""
    queries, keys = torch.nn.functional.normalize(embeddings).chunk(2)
    return torch.nn.functional.cross_entropy(5 * queries @ keys.T, torch.arange(len(keys), device=keys.device))


def cached_backward(engine, inputs: torch.Tensor, loss_of, chunk_size: int) -> torch.Tensor:
    """Every rank must have as many chunks."""
    chunks = inputs.split(chunk_size)
    with engine.probe(), torch.no_grad():  # a probe puts the random state back, so dropout repeats below
        embeddings = torch.cat([engine(chunk) for chunk in chunks])
    loss = loss_of(embeddings.requires_grad_())
    (cache,) = torch.autograd.grad(loss, embeddings)
    for chunk, grad in zip(chunks, cache.split(chunk_size), strict=True):
        engine.backward((engine(chunk) * grad).sum())
    return loss.detach()


def main() -> list[float]:
    engine = zero3_engine()
    inputs, _ = points(16, 0, engine.device)
    pairs, history = torch.cat([inputs, inputs + 0.3 * torch.randn_like(inputs)]), []
    for _ in range(5):
        history.append(cached_backward(engine, pairs, contrastive_loss, chunk_size=8).item())
        engine.step()
    say(f"The contrastive loss fell from {history[0]:.3f} to {history[-1]:.3f}.")
    return history


if __name__ == "__main__":
    main()
