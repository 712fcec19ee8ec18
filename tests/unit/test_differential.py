"""Random small models, settings and reads against the twin. `make fuzz` draws many more."""

import contextlib
import os
import random

import pytest
import torch
from harness import DTYPES, Setup, assert_ours_ran, batch, native_collectives
from torch import nn
from torch.utils.checkpoint import checkpoint

FIRST_SEED, DRAWS = int(os.environ.get("FIRST_SEED", 0)), int(os.environ.get("DRAWS", 36))
SEEDS = [
    pytest.param(seed, marks=[pytest.mark.slow] if seed % 2 and os.environ.get("WORLD_SIZE") != "2" else [])
    for seed in range(FIRST_SEED, FIRST_SEED + DRAWS)
]
pytestmark = [
    pytest.mark.ranks(1, 2, 3, 4),
    pytest.mark.filterwarnings("ignore:Initializing zero-element", "ignore:None of the inputs"),
]


class Layer(nn.Module):
    def __init__(self, rng, width):
        super().__init__()
        inner = rng.choice([0, 1, 2, 5, 17])
        self.up, self.down = nn.Linear(width, inner, rng.random() < 0.7), nn.Linear(inner, width, rng.random() < 0.7)
        self.gain = nn.Parameter(torch.full(rng.choice([(), (1,), (width,)]), 0.5))
        for param in self.parameters():
            param.requires_grad_(rng.random() < 0.8)

    def forward(self, x):
        return x + self.gain * self.down(torch.tanh(self.up(x)))


class RandomModel(nn.Module):
    def __init__(self, seed, ranks_differ, leaf):
        super().__init__()
        rng = random.Random(seed)
        self.seed, self.ranks_differ, self.width = seed, ranks_differ, rng.choice([1, 3, 8, 11])
        self.reentrant, self.path_changes = rng.choice([None, None, True, False]), rng.random() < 0.5
        self.first = nn.Linear(self.width, self.width)
        self.layers = nn.ModuleList(Layer(rng, self.width) for _ in range(rng.randint(1, 5)))
        self.last = nn.Linear(self.width, self.width)
        if rng.random() < 0.4:
            self.last.weight = self.first.weight
        self._z3_leaf = leaf

    def forward(self, data):
        rng = random.Random(f"{self.seed} {data.number * self.path_changes} {data.rank * self.ranks_differ}")
        x = self.first(data.randn(3, self.width, dtype=self.last.bias.dtype))
        for layer in rng.choices(self.layers, k=rng.randint(0, 6)):
            x = layer(x) if self.reentrant is None else checkpoint(layer, x, use_reentrant=self.reentrant)
        return (self.last(x).float() - 1).square().mean()


@pytest.mark.parametrize("seed", SEEDS)
def test_draw(seed):
    rng = random.Random(seed)
    stage, precision = rng.randrange(4), rng.choice(["fp32", *DTYPES])
    setup = Setup(
        stage,
        precision,
        gas=rng.choice([1, 2, 3]),
        offload=stage > 0 and rng.random() < 0.3,
        fp32_accumulation=stage > 0 and rng.random() < 0.4,
        sync=rng.choice([None, "step", "backward"]),
        clip=rng.choice([0.0, 0.3]),
        bucket=rng.choice([1, 10, 100, 10**6]),
        persist_below=rng.choice([0, 5, 40, 10**6]),
    )
    sizes = ("stage3_prefetch_bucket_size", "stage3_max_reuse_distance", "stage3_max_live_parameters")
    zero = {name: rng.choice([0, 50, 10**6]) for name in sizes}
    zero |= {name: rng.random() < 0.3 for name in ("round_robin_gradients", "parameter_alignment")}
    ranks_differ = rng.random() < 0.6
    leaf = stage == 3 and ranks_differ and setup.persist_below < 10**6

    def make_model():
        return RandomModel(seed, ranks_differ, leaf)

    def make_optimizer(params):
        params = list(params)
        groups = [params[:1], params[1::2], params[2::2]]
        return torch.optim.SGD([{"params": group} for group in groups if group], lr=0.02, momentum=0.5)

    engine, twin = setup.engine(make_model, make_optimizer, zero=zero), setup.twin(make_model, make_optimizer)
    with native_collectives() if rng.random() < 0.25 else contextlib.nullcontext():
        for number in range(3 * setup.gas):
            if rng.random() < 0.2:
                with engine.probe("last.*"):
                    engine.backward(engine(batch(99)))
            with engine.no_sync() if rng.random() < 0.2 else contextlib.nullcontext():
                engine.backward(engine(batch(number)))
            twin.backward(number)
            if rng.random() < 0.7:
                twin.assert_grads(engine.grads.items())
            engine.step()
            if (number + 1) % setup.gas == 0:
                twin.step()
    twin.assert_weights(engine)
    assert engine.skipped_steps == 0
    assert_ours_ran(engine)
