"""Random programs of reads, views, writes, assignments, kept references and updates, against one plain process."""

import os
import random

import pytest
import torch
import torch.distributed as dist
from harness import DEVICE, Batch, Net, Setup, assert_ours_ran, rank, seeded, sgd, world_size
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

pytestmark = pytest.mark.ranks(2, 3)
FIRST_SEED, DRAWS = int(os.environ.get("FIRST_SEED", 0)), int(os.environ.get("DRAWS", 12))
LENGTH = 70
SETUPS = [Setup(3), Setup(2), Setup(3, offload=True), Setup(3, sync="step", persist_below=0), Setup(1), Setup(0)]
NAMES = ["embed.weight", "blocks.0.up.weight", "blocks.1.up.weight", "blocks.0.up.bias", "blocks.1.norm.bias"]

VIEWS = [
    lambda x: x,
    lambda x: x.detach(),
    lambda x: x.data,
    lambda x: x.view(-1)[2:],
    lambda x: x[1:3],
    lambda x: x[-1],
    lambda x: x.t(),
    lambda x: x[..., ::2],
    lambda x: x.unsqueeze(0).transpose(0, -1),
    lambda x: x.chunk(2)[1],
]
READS = [
    torch.clone,
    torch.norm,
    torch.flatten,
    lambda x: x.norm(float("inf")),
    lambda x: x.double().square().sum(),
    lambda x: torch.tensor(x.tolist()),
    lambda x: torch.cat([x.reshape(-1), x.reshape(-1)]),
]
WRITES = [
    lambda x, values: x.mul_(0.75),
    lambda x, values: x.clamp_(-0.1, 0.2),
    lambda x, values: x.copy_(values),
    lambda x, values: x.add_(values, alpha=0.5),
    lambda x, values: x.zero_(),
    lambda x, values: x.sub_(x.mean()),
    lambda x, values: torch.lerp(x, values, 0.25, out=x),
]


class Program:
    """Each action draws the same on all ranks, and is then carried out on the engine's model and on the twin."""

    def __init__(self, seed):
        self.random, self.setup = random.Random(seed), SETUPS[seed % len(SETUPS)]
        self.engine, twin = self.setup.engine(), seeded(Net).to(DEVICE)
        self.models, self.optimizer = (self.engine.module, twin), sgd(twin.parameters())
        self.kept, self.backups, self.log, self.batches = [], {}, [], 0

    def note(self, *what):
        self.log.append(" ".join(map(str, what)))

    def pick(self, options):
        number = self.random.randrange(len(options))
        self.note("  choice", number)
        return options[number]

    def params(self):
        self.note("  of", name := self.random.choice(NAMES))
        return [model.get_parameter(name) for model in self.models]

    def operands(self, on_all):
        """A pair of like tensors, and the ranks that have it. None if there is none now."""
        kind, everyone = self.pick(["weight", "gradient", "kept"]), range(world_size())
        if kind == "kept":
            usable = [each for each in self.kept if not on_all or len(each[1]) == world_size()]
            return self.pick(usable) if usable else (None, everyone)
        params, view = self.params(), self.pick(VIEWS)
        pair = [param if kind == "weight" else param.grad for param in params]
        assert (pair[0] is None) == (pair[1] is None)
        return None if pair[1] is None else list(map(view, pair)), everyone

    def some(self, ranks):
        return self.pick([ranks, ranks, ranks[:1], ranks[-1:]])

    def values(self, like):
        return Batch((self.random.randrange(1000), 0)).randn(like.shape) / 3

    def read(self):
        (pair, ranks), function = self.operands(on_all=False), self.pick(READS)
        if rank() in self.some(ranks) and pair:
            torch.testing.assert_close(*(function(each).cpu() for each in pair), rtol=1e-4, atol=2e-5)
        if self.pick([True, False, False]):
            dist.barrier()

    def keep(self):
        pair, ranks = self.operands(on_all=True)
        if pair and pair[1].dim():
            ranks = self.some(ranks)
            self.kept.append(([each.detach() for each in pair] if rank() in ranks else None, ranks))

    def write(self):
        (pair, _), function = self.operands(on_all=True), self.pick(WRITES)
        if pair:
            values = self.values(pair[1])
            for each in pair:
                function(each, values)

    def assign_weight(self):
        params, restores = self.params(), self.pick([True, False])
        values, backups = self.values(params[1]), self.backups.pop(params[1], None)
        if backups is None:
            self.backups[params[1]] = [param.data for param in params]
        for number, param in enumerate(params):
            param.data = backups[number] if backups and restores else values + param.data / 2
        if self.setup.stage in (1, 2):  # where the old storage is part of the buffer that the update writes
            self.evaluate()
            for param, backup in zip(params, self.backups.pop(params[1]), strict=True):
                param.data = backup

    def assign_gradient(self):
        params, kind = self.params(), self.pick(["new", "twice", "detached", "data", "none"])
        values = self.values(params[1])
        for param in params if params[1].grad is not None else ():
            old = param.grad
            if kind == "data":
                param.grad.data = values.clone()
            else:
                param.grad = None
                param.grad = {"new": values.clone, "twice": lambda g=old: 2 * g, "detached": old.detach}.get(
                    kind, lambda: None
                )()

    def clip(self):
        function = self.pick([clip_grad_norm_, clip_grad_value_])
        for model in self.models if any(param.grad is not None for param in self.models[1].parameters()) else ():
            function(model.parameters(), 0.2)

    @torch.enable_grad()
    def train(self):
        """Goes on to the next of backward and step."""
        if self.batches % 2 == 0:
            self.engine.backward(self.engine(Batch((self.batches, rank()))))
            if self.setup.stage < 3:  # where the gradients may be unreduced, and need every rank
                self.engine.allreduce_gradients()
            for other in range(world_size()):
                (self.models[1](Batch((self.batches, other))) / world_size()).backward()
        else:
            self.engine.step()
            self.optimizer.step()
            self.optimizer.zero_grad()
        self.batches += 1

    @torch.no_grad()
    def evaluate(self):
        if rank() in self.some(range(world_size())):
            torch.testing.assert_close(*(model(Batch((99, 0))) for model in self.models), rtol=1e-4, atol=1e-5)

    @torch.no_grad()
    def run(self):
        actions = 4 * [self.read] + 2 * [self.write, self.keep, self.train]
        actions += [self.assign_weight, self.assign_gradient, self.clip, self.evaluate]
        for _ in range(LENGTH):
            self.note((action := self.random.choice(actions)).__name__)
            action()
        self.note("the end")
        for pair, ranks in [*self.kept, *((each, range(world_size())) for each in self.backups.values())]:
            if rank() in ranks:
                torch.testing.assert_close(pair[0].clone(), pair[1], rtol=1e-4, atol=2e-5)
        for ours, plain in zip(*(model.parameters() for model in self.models), strict=True):
            torch.testing.assert_close(ours.clone(), plain, rtol=1e-4, atol=2e-5)
        dist.barrier()


@pytest.mark.parametrize("seed", range(FIRST_SEED, FIRST_SEED + DRAWS))
def test_a_random_program_gives_one_processs_values(seed):
    program = Program(seed)
    try:
        program.run()
    except BaseException:
        print(program.setup, *program.log, sep="\n")
        raise
    assert_ours_ran(program.engine)
