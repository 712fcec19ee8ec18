"""Random small models, settings and moves against the twin. `make fuzz` draws many more."""

import contextlib
import copy
import os
import random

import deepspeed
import pytest
import torch
from harness import DTYPES, Setup, assert_ours_ran, batch, micro_step, native_collectives, rank, world_size
from small_model import Small, plain
from torch import nn
from torch.utils.checkpoint import checkpoint

from deepspeed_ext.compat.names import is_before
from deepspeed_ext.errors import RankMismatchError

FIRST_SEED, DRAWS = int(os.environ.get("FIRST_SEED", 0)), int(os.environ.get("DRAWS", 24))
SEEDS = range(FIRST_SEED, FIRST_SEED + DRAWS)
pytestmark = [
    pytest.mark.ranks(1, 2, 3, 4),
    pytest.mark.filterwarnings(
        "ignore:Initializing zero-element", "ignore:None of the inputs", "ignore:.*save_checkpoint"
    ),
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

    def forward(self, data, x=None):
        rng = random.Random(f"{self.seed} {self.route(data)}")
        x = self.first(data.randn(3, self.width, dtype=self.last.bias.dtype) * (1 if x is None else x))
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

    def __init__(self, seed, folder):
        self.folder, self.saved, self.second = folder, None, None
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
        if is_before("0.19.8"):
            del zero["parameter_alignment"]

        # A path lasts for one pass, for long enough that the ranks' schedule settles, or for ever.
        ranks_differ, lasts = rng.random() < 0.4, rng.choice([1, 4, 4, 5, 1000])
        changing = rng.choice([range(world_size()), [rng.randrange(world_size())]])
        is_gathering = stage == 3 and setup.persist_below < 10**6
        leaf = is_gathering and (ranks_differ or rng.random() < 0.3)
        self.may_be_refused = is_gathering and not leaf and len(changing) < world_size()
        self.lasts = lasts = max(lasts, 4) if self.may_be_refused else lasts
        self.ranks_agree = not ranks_differ
        self.calm = rng.choice([0, 4])  # passes before the first move
        self.end = self.calm + 7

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
        self.trainable = [name for name, param in self.twin.params.items() if param.requires_grad]

    def chance(self, share):
        return self.rng.random() < share and self.passes >= self.calm

    def run(self):
        while self.passes < self.end:
            start = self.passes
            try:
                self.fail_and_recover() if self.chance(
                    0.25
                ) and 0 < start < self.end - self.setup.gas else self.train_a_window()
            except RankMismatchError:  # stage 3 cannot follow ranks into different modules
                turns = (number // self.lasts for number in range(start, start + self.setup.gas))
                if not (self.may_be_refused and any(turn % 2 for turn in turns)):
                    raise
                self.engine.grads.discard()
                self.twin.optimizer.zero_grad()
            self.passes = start + self.setup.gas
        for name in self.trainable:  # DeepSpeed shows no master weights of frozen ones
            self.engine.module.get_parameter(name).requires_grad_(True)

    def train_a_window(self):
        engine, twin = self.engine, self.twin
        if self.chance(0.3):
            self.freeze_and_unfreeze()
        # Drawn ahead, because ranks that are refused may stop at different moves.
        for position, seed in enumerate([self.rng.random() for _ in range(self.setup.gas)]):
            rng, number, is_calm = random.Random(seed), self.passes + position, self.passes < self.calm

            def chance(share, rng=rng, is_calm=is_calm):
                return rng.random() < share and not is_calm

            if chance(0.12):
                with engine.probe("last.*"):
                    engine.backward(engine(batch(0)))
            if chance(0.12) and position == 0:
                engine.backward(engine(batch(0)))
                engine.zero_grad()
            if chance(0.15) and self.ranks_agree:
                self.drop_a_second_engines_pass()
            with engine.no_sync() if chance(0.2) else contextlib.nullcontext():
                engine.backward(engine(batch(number)))
            twin.backward(number)
            if chance(0.1):  # two passes for one step
                engine.backward(engine(batch(0)))
                twin.backward(0)
            if chance(0.4):
                # After an update a weight may round the other way to 16 bits, and these sums can nearly cancel.
                has_drifted = self.setup.precision != "fp32" and engine.global_steps > 0
                twin.assert_grads(engine.grads.items(), slack=1 + has_drifted)
            if self.move_at_any_moment(rng, chance):
                return
            engine.step()
            if position + 1 == self.setup.gas:
                twin.step()
            if self.move_at_any_moment(rng, chance):
                return

    def move_at_any_moment(self, rng, chance):
        """Returns whether the window is over."""
        if self.may_be_refused:  # these moves have collectives of DeepSpeed's, which check nothing
            return False
        if chance(0.08) and self.passes + self.setup.gas < self.end:  # the masters follow at the next pass
            self.write(rng)
        if chance(0.04):
            self.engine.save_checkpoint(self.folder)
            self.saved = copy.deepcopy(
                (self.twin.model.state_dict(), self.twin.optimizer.state_dict(), self.twin.start)
            )
        elif self.saved and chance(0.25) and self.engine.global_steps:
            self.engine.load_checkpoint(self.folder)
            weights, state, self.twin.start = copy.deepcopy(self.saved)
            self.twin.model.load_state_dict(weights)
            self.twin.optimizer.load_state_dict(state)
            self.twin.optimizer.zero_grad()
            return True
        return False

    def freeze_and_unfreeze(self):
        for name in self.trainable:
            is_trained = self.rng.random() < 0.6 or name == "first.bias"  # which keeps every layer in the graph
            for model in (self.engine.module, self.twin.model):
                model.get_parameter(name).requires_grad_(is_trained)

    @torch.no_grad()
    def write(self, rng):
        name = rng.choice(list(self.twin.params))
        param, twins = self.engine.module.get_parameter(name), self.twin.params[name]
        # Values that 16 bits hold, and far from the old ones: an element that a write leaves equal keeps its digits.
        value = torch.where(twins > 0, -1.0, 1.0) * rng.choice([0.125, 0.25])
        with deepspeed.zero.GatheredParameters([param] if twins.numel() else [], modifier_rank=0):
            param.copy_(value)
        self.twin.start[name] += value - twins
        twins.copy_(value)

    def drop_a_second_engines_pass(self):
        """As a generator's pass goes through its critic."""
        self.second = self.second or self.setup.engine(Small)
        self.second.backward(self.engine(batch(0), plain(self.second, batch(0))))
        self.second.step()
        self.engine.zero_grad()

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
def test_draw(seed, shared_path):
    draw = Draw(seed, shared_path)
    with native_collectives() if draw.rng.random() < 0.25 else contextlib.nullcontext():
        draw.run()
    draw.twin.assert_weights(draw.engine)
    assert draw.engine.skipped_steps == 0
    assert_ours_ran(draw.engine)
