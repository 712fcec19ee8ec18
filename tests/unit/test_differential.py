"""Random small models, settings and moves against the twin. `make fuzz` draws many more."""

import contextlib
import itertools
import os
import random

import pytest
import torch
from harness import DTYPES, Setup, assert_ours_ran, batch, micro_step, native_collectives, rank, world_size
from torch import nn
from torch.utils.checkpoint import checkpoint

from deepspeed_ext.errors import RankMismatchError

FIRST_SEED, DRAWS = int(os.environ.get("FIRST_SEED", 0)), int(os.environ.get("DRAWS", 24))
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


class Failure(Exception):
    pass


def fail(*unused):
    raise Failure


class RandomModel(nn.Module):
    """`route(data)` decides which layers run. `trap` is where to raise: the pass, and a share of its way."""

    def __init__(self, seed, route, leaf):
        super().__init__()
        rng = random.Random(seed)
        self.seed, self.route, self.trap, self.width = seed, route, None, rng.choice([1, 3, 8, 11])
        self.reentrant = rng.choice([None, None, True, False])
        self.first = nn.Linear(self.width, self.width)
        self.layers = nn.ModuleList(Layer(rng, self.width) for _ in range(rng.randint(1, 5)))
        self.last = nn.Linear(self.width, self.width)
        if rng.random() < 0.4:
            self.last.weight = self.first.weight
        self._z3_leaf = leaf

    def forward(self, data):
        rng = random.Random(f"{self.seed} {self.route(data)}")
        x = self.first(data.randn(3, self.width, dtype=self.last.bias.dtype))
        path = rng.choices(self.layers, k=rng.randint(0, 6))
        for position, layer in enumerate([*path, None]):
            if self.trap and position == int(self.trap[1] * (len(path) + 1)):
                x.register_hook(fail) if self.trap[0] == "backward" else fail()
            if layer is not None:
                x = layer(x) if self.reentrant is None else checkpoint(layer, x, use_reentrant=self.reentrant)
        return (self.last(x).float() - 1).square().mean()


def make_optimizer(params):
    params = list(params)
    groups = [params[:1], params[1::2], params[2::2]]
    return torch.optim.SGD([{"params": group} for group in groups if group], lr=0.02, momentum=0.5)


class Draw:
    """One program, run on an engine and on its twin. Every rank draws the same."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        stage, precision = rng.randrange(4), rng.choice(["fp32", *DTYPES])
        self.setup = setup = Setup(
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

        # A path lasts for one pass, for long enough that the ranks' schedule settles, or for ever.
        ranks_differ, lasts = rng.random() < 0.4, rng.choice([1, 4, 4, 5, 1000])
        changing = rng.choice([range(world_size()), [rng.randrange(world_size())]])
        is_gathering = stage == 3 and setup.persist_below < 10**6
        leaf = is_gathering and (ranks_differ or rng.random() < 0.3)
        self.may_be_refused = is_gathering and not leaf and len(changing) < world_size()
        lasts = max(lasts, 4) if self.may_be_refused else lasts
        self.calm = rng.choice([0, 4])  # passes before the first move

        def route(data):
            turn = data.number // lasts
            return (
                turn if len(changing) == world_size() else turn % 2 * (data.rank in changing)
            ), data.rank * ranks_differ

        def make_model():
            return RandomModel(seed, route, leaf)

        self.engine = setup.engine(make_model, make_optimizer, zero=zero)
        self.twin = setup.twin(make_model, make_optimizer)
        self.passes = 0

    def chance(self, share):
        return self.rng.random() < share and self.passes >= self.calm

    def run(self):
        end = self.calm + 7
        while self.passes < end:
            start = self.passes
            try:
                self.fail_and_recover() if self.chance(
                    0.25
                ) and 0 < start < end - self.setup.gas else self.train_a_window()
            except RankMismatchError:  # stage 3 cannot follow ranks into different modules
                if not self.may_be_refused:
                    raise
                self.engine.grads.discard()
                self.twin.optimizer.zero_grad()
            self.passes = start + self.setup.gas

    def train_a_window(self):
        engine, twin = self.engine, self.twin
        probes, holds, reads = ([self.chance(share) for _ in range(self.setup.gas)] for share in (0.15, 0.2, 0.5))
        for number, probe, hold, read in zip(itertools.count(self.passes), probes, holds, reads):
            if probe:
                with engine.probe("last.*"):
                    engine.backward(engine(batch(0)))
            with engine.no_sync() if hold else contextlib.nullcontext():
                engine.backward(engine(batch(number)))
            twin.backward(number)
            if read:
                twin.assert_grads(engine.grads.items())
            engine.step()
        twin.step()

    def fail_and_recover(self):
        """An exception in mid-pass, on all ranks or on one."""
        rng, engine = self.rng, self.engine
        trap, failing_pass = (rng.choice(["forward", "backward"]), rng.random()), rng.randrange(self.setup.gas)
        fails = rank() in rng.choice([range(world_size()), [rng.randrange(world_size())]])
        with pytest.raises((Failure, RankMismatchError)):  # the latter if another rank raises first
            for position in range(self.setup.gas):
                engine.module.trap = trap if fails and position == failing_pass else None
                micro_step(engine, self.passes + position)
        engine.module.trap = None
        engine.grads.discard()


@pytest.mark.parametrize("seed", SEEDS)
def test_draw(seed):
    draw = Draw(seed)
    with native_collectives() if draw.rng.random() < 0.25 else contextlib.nullcontext():
        draw.run()
    draw.twin.assert_weights(draw.engine)
    assert draw.engine.skipped_steps == 0
    assert_ours_ran(draw.engine)
