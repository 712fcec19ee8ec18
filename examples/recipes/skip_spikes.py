"""Skips an update whose gradient norm is far above that of the last few."""

import collections
import statistics

from toy import losses, points, say, zero3_engine


def skip_spikes(engine, factor: float = 10, memory: int = 20) -> list[float]:
    """Returns the list that gains each skipped update's norm."""
    recent, skipped = collections.deque(maxlen=memory), []

    def check(engine) -> None:
        norm = engine.grads.global_norm()  # the same on every rank, so all decide alike
        if len(recent) >= 3 and norm > factor * statistics.median(recent):
            skipped.append(norm)
            engine.grads.discard()
        recent.append(norm)  # a spike too, so that a lasting change is accepted in the end

    engine.register_step_hook(check)
    return skipped


def main() -> list[float]:
    engine = zero3_engine()
    skipped = skip_spikes(engine)
    for step in range(8):
        loss = losses(engine, *points(16, step, engine.device)).mean()
        engine.backward(loss * (1000 if step == 5 else 1))
        engine.step()
    say(f"Skipped {len(skipped)} of 8 updates, with a norm of {skipped[0]:.0f}.")
    return skipped


if __name__ == "__main__":
    main()
