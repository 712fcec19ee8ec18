"""A Hessian-vector product, and with it the loss's sharpest curvature by power iteration."""

import torch
from toy import losses, points, say, zero3_engine

import deepspeed_ext


def hessian_times(engine, compute_loss, vector: dict[str, torch.Tensor]):
    """`vector` has a whole tensor for each parameter's name. The result is averaged over the ranks, and sharded."""
    params = [engine.module.get_parameter(name) for name in vector]
    with engine.probe(params) as probe:
        grads = torch.autograd.grad(compute_loss(), params, create_graph=True)
        engine.backward(sum((grad * part).sum() for grad, part in zip(grads, vector.values(), strict=True)))
    return probe.grads


def main() -> float:
    engine = zero3_engine()
    batch = points(16, 0, engine.device)
    trainable = {name: param for name, param in engine.module.named_parameters() if param.requires_grad}
    vector = {name: torch.randn(deepspeed_ext.full_shape(p)).to(engine.device) for name, p in trainable.items()}
    for _ in range(10):
        product = hessian_times(engine, lambda: losses(engine, *batch).mean(), vector)
        curvature = product.global_norm()
        vector = {name: part / curvature for name, part in product.items()}
    say(f"The Hessian's largest eigenvalue is about {curvature:.2f} in magnitude.")
    return curvature


if __name__ == "__main__":
    main()
