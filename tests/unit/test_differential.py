"""Random small models, settings and moves against the twin. `make fuzz` draws many more."""

import contextlib
import copy
import os
import random

import deepspeed
import pytest
import torch
from harness import DTYPES, TOLERANCE, Setup, assert_ours_ran, batch, micro_step, native_collectives, rank, world_size
from small_model import Small, plain
from torch import nn
from torch.utils.checkpoint import checkpoint

from deepspeed_ext.compat.names import is_before
from deepspeed_ext.errors import RankMismatchError
from deepspeed_ext.gradients.window import Contents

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


def on_ranks(takes_part):
    return lambda model, data: model(data) * takes_part[data.rank]


class Draw:
    """One program, run on an engine and on its twin. Every rank draws the same."""

    def __init__(self, seed, folder):
        self.folder, self.saved, self.second = folder, None, None
        self.rng = rng = random.Random(seed)
        stage, precision = rng.choice([0, 1, 2, 3, 3]), rng.choice(["fp32", *DTYPES])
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
        leaf = stage == 3 and rng.random() < 0.15
        self.ranks_agree = not ranks_differ and len(changing) == world_size()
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
            if self.chance(0.25) and 0 < start < self.end - self.setup.gas:
                self.fail_and_recover()
            elif self.chance(0.2):
                self.train_joined()
            else:
                self.train_a_window()
            self.passes = start + self.setup.gas
        for name in self.trainable:  # DeepSpeed shows no master weights of frozen ones
            self.engine.module.get_parameter(name).requires_grad_(True)

    def train_a_window(self):
        engine, twin = self.engine, self.twin
        if self.chance(0.3):
            self.freeze_and_unfreeze()
        for position in range(self.setup.gas):
            number = self.passes + position
            if self.chance(0.12):
                with engine.probe("last.*"):
                    engine.backward(engine(batch(0)))
            if self.chance(0.12) and position == 0:
                engine.backward(engine(batch(0)))
                engine.zero_grad()
            if self.chance(0.15) and self.ranks_agree:
                self.drop_a_second_engines_pass()
            if self.chance(0.15):
                self.hold_back_more_on_one_rank()
            with engine.no_sync() if self.chance(0.2) else contextlib.nullcontext():
                engine.backward(engine(batch(number)))
            twin.backward(number)
            if self.chance(0.1):  # two passes for one step
                engine.backward(engine(batch(0)))
                twin.backward(0)
            if self.chance(0.4):
                # After an update a weight may round the other way to 16 bits, and these sums can nearly cancel.
                has_drifted = (is_rounded := self.setup.precision != "fp32") and engine.global_steps > 0
                is_reduced = engine._training.window.contents is Contents.REDUCED
                self.read_on_some_ranks(
                    lambda slack=1 + is_rounded + has_drifted: twin.assert_grads(engine.grads.items(), slack),
                    not is_reduced,
                )
            if self.move_at_any_moment():
                return
            engine.step()
            if position + 1 == self.setup.gas:
                twin.step()
            if self.move_at_any_moment():
                return

    def train_joined(self):
        counts = [self.rng.randint(0, self.setup.gas) for _ in range(world_size())]
        counts[self.rng.randrange(world_size())] = self.setup.gas
        with self.engine.join():
            for position in range(counts[rank()]):
                micro_step(self.engine, self.passes + position)
        for position in range(self.setup.gas):
            self.twin.backward(self.passes + position, loss_of=on_ranks([position < count for count in counts]))
        self.twin.step()

    def hold_back_more_on_one_rank(self):
        busy = self.rng.randrange(world_size())
        if rank() == busy:
            with self.engine.no_sync():
                self.engine.backward(self.engine(batch(1)))
        self.twin.backward(1, loss_of=on_ranks([other == busy for other in range(world_size())]))

    def read_on_some_ranks(self, read, needs_all=False):
        readers, others_wait = (
            self.rng.choice([range(world_size()), [self.rng.randrange(world_size())]]),
            self.chance(0.5),
        )
        if needs_all or rank() in readers:
            read()
        if others_wait:
            torch.distributed.barrier()

    @torch.no_grad()
    def evaluate_unequally(self):
        counts = [self.rng.randint(1, 4) for _ in range(world_size())]

        def evaluate():
            for number in range(counts[rank()]):
                loss = self.engine(batch(number)).item()
                assert loss == pytest.approx(
                    self.twin.model(batch(number)).item(), 10 * TOLERANCE[self.setup.precision]
                )

        self.read_on_some_ranks(evaluate)

    def move_at_any_moment(self):
        """Returns whether the window is over."""
        if self.chance(0.15):
            self.evaluate_unequally()
        if self.chance(0.08) and self.passes + self.setup.gas < self.end:  # the masters follow at the next pass
            self.write(self.rng)
        if self.chance(0.04):
            self.engine.save_checkpoint(self.folder)
            self.saved = copy.deepcopy(
                (self.twin.model.state_dict(), self.twin.optimizer.state_dict(), self.twin.start)
            )
        elif self.saved and self.chance(0.25) and self.engine.global_steps:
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
        draw.twin.assert_weights(draw.engine)  # until here, a rank may be serving one that still evaluates
    assert draw.engine.skipped_steps == 0
    assert_ours_ran(draw.engine)
