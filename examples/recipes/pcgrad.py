"""The cosine between two losses' gradients, and PCGrad (Yu et al., 2020), which removes their conflict."""

from toy import CLASSES, losses, points, say, zero3_engine


def gradient_of(engine, compute_loss):
    trainable = [param for param in engine.module.parameters() if param.requires_grad]  # "*" has frozen ones too
    with engine.probe(trainable) as probe:
        engine.backward(compute_loss())
    return probe.grads


def pcgrad_step(engine, first_loss, second_loss) -> float:
    """Where the two conflict, each loses its part along the other. Returns their cosine."""
    first, second = gradient_of(engine, first_loss), gradient_of(engine, second_loss)
    dot, first_norm, second_norm = first.dot(second), first.global_norm(), second.global_norm()
    engine.grads.add(first, alpha=1 - dot / first_norm**2 if dot < 0 else 1)
    engine.grads.add(second, alpha=1 - dot / second_norm**2 if dot < 0 else 1)
    engine.step()
    return dot / (first_norm * second_norm)


def main() -> list[float]:
    engine = zero3_engine()
    inputs, labels = points(16, 0, engine.device)
    tasks = [lambda shift=shift: losses(engine, inputs, (labels + shift) % CLASSES).mean() for shift in (0, 1)]
    cosines = [pcgrad_step(engine, *tasks) for _ in range(4)]
    say("Cosines between the two tasks' gradients: " + ", ".join(f"{cosine:.2f}" for cosine in cosines))
    return cosines


if __name__ == "__main__":
    main()
