"""DP-SGD (Abadi et al., 2016): clip each sample's gradient, and add noise. Opacus keeps the privacy accounts.

Like Opacus by default, this draws from torch's generator, which is not cryptographically secure.
"""

import secrets

import torch
import torch.distributed as dist
from opacus.accountants import RDPAccountant
from toy import accuracy, losses, points, say, zero3_engine


def clipped_backward(engine, inputs, labels, max_norm: float, expected_batch: float) -> None:
    """`expected_batch` counts all ranks. A probe puts the random state back, so dropout is the same in both passes."""
    is_real = float(len(inputs) > 0)
    if not is_real:  # under ZeRO-3 every rank must run the model
        inputs, labels = inputs.new_zeros(1, *inputs.shape[1:]), labels.new_zeros(1)
    with engine.probe(), engine.per_sample() as samples:
        engine.backward(losses(engine, inputs, labels).sum())
    factors = is_real * (max_norm / (samples.global_norm() + 1e-6)).clamp(max=1)
    engine.backward((losses(engine, inputs, labels) * factors).sum() * dist.get_world_size() / expected_batch)


def add_noise_at_each_update(engine, std: float) -> None:
    seed = [secrets.randbits(63)]
    dist.broadcast_object_list(seed)  # `set` takes the same value on every rank
    generator = torch.Generator(engine.device).manual_seed(seed[0])

    def add_noise(engine) -> None:
        for name, grad in engine.grads.items():
            engine.grads.set(name, torch.normal(grad, std, generator=generator))

    engine.register_step_hook(add_noise)


def main() -> tuple[float, float]:
    engine, accountant = zero3_engine(rate=1.0), RDPAccountant()
    inputs, labels = points(1000, 0, engine.device)
    rate, max_norm, noise_multiplier = 0.03, 1.0, 1.2
    expected_batch = rate * len(inputs) * dist.get_world_size()
    add_noise_at_each_update(engine, noise_multiplier * max_norm / expected_batch)
    generator = torch.Generator().manual_seed(secrets.randbits(63))
    for _ in range(15):
        chosen = torch.rand(len(inputs), generator=generator) < rate  # the accounts assume Poisson sampling
        clipped_backward(engine, inputs[chosen], labels[chosen], max_norm, expected_batch)
        engine.step()
        accountant.step(noise_multiplier=noise_multiplier, sample_rate=rate)
    reached, epsilon = accuracy(engine), accountant.get_epsilon(delta=1e-5)
    say(f"Accuracy {reached:.0%} at epsilon {epsilon:.2f}, delta 1e-5.")
    return reached, epsilon


if __name__ == "__main__":
    main()
