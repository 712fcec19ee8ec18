"""Why a weight has no per-sample gradient. Each text completes a sentence that names the weight."""

from .rows import Layout, Scattered

UNSEEN = (
    "its gradient comes by a way that cannot be followed: a custom autograd function, TorchScript, a second "
    "derivative, or a forward pass from before the block."
)
NO_ROW = (
    "its gradient does not come through the rows of the model's inputs. Pass the batch to the engine's forward as "
    "tensors whose first dimension is the samples. If a tensor that the batch shares enters a reentrant checkpoint, "
    "use use_reentrant=False."
)
HOOKED = "a hook changes its gradient, and sees only the sum over the samples."
COMPLEX = "it is used in complex arithmetic."
UNCOUNTED = "a reentrant checkpoint used it where forward had not, or is from a forward pass before the block."


def not_rows(layout: Layout, operation: str) -> str:
    if isinstance(layout, Scattered):
        return (
            f"the rows of its `{operation}` are not samples, but picked or reordered, as tokens routed to experts are."
        )
    return (
        f"its `{operation}` works on values that combine several samples. Samples are the first dimension of the "
        "model's inputs."
    )


def mixing(place: str) -> str:
    return (
        f"{place} makes the samples depend on each other, which affects it and all that runs before it. For "
        "BatchNorm, eval() ends that. For packed documents, attention's mask must keep them apart."
    )


def not_repeatable(operation: str, reason: str) -> str:
    return f"its `{operation}` cannot be repeated in backward, because {reason}."
