"""Small models, engines over them, and the single-process twin that says what is right."""

import collections
import contextlib
import copy
import dataclasses
import json
import os

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.fp16.fused_optimizer import FP16_Optimizer
from deepspeed.runtime.fp16.unfused_optimizer import FP16_UnfusedOptimizer
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer
from deepspeed.utils import groups, safe_get_full_fp32_param
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import deepspeed_ext
from deepspeed_ext.comm.group import CommGroup
from deepspeed_ext.compat.names import is_before
from deepspeed_ext.reduction.gather import gather_one
from deepspeed_ext.runtime.stages.base import ExtendedOptimizer

DEVICE = torch.device(get_accelerator().device_name())
GROUP_TIMEOUT = int(os.environ.get("GROUP_TIMEOUT", 90))
EXTRA_SETTINGS = json.loads(os.environ.get("EXTRA_SETTINGS", "{}"))  # for the "deepspeed_ext" block of every engine
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
TOLERANCE = {"fp32": 2e-5, "bf16": 4e-2, "fp16": 6e-3}
STAGES = [0, 1, 2, 3]
_engines = []


def rank():
    return dist.get_rank()


def world_size():
    return dist.get_world_size()


class Block(nn.Module):
    def __init__(self, width, inner=13):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, inner), nn.Linear(inner, width)

    def forward(self, x):
        return x + self.down(torch.tanh(self.up(self.norm(x))))


class Net(nn.Module):
    """Sizes that divide by nothing, a tied weight, a scalar, a frozen layer and an unused one."""

    def __init__(self, reentrant=None):
        super().__init__()
        self.reentrant = reentrant
        self.embed = nn.Embedding(11, 7)
        self.blocks = nn.ModuleList(Block(7) for _ in range(2))
        self.frozen = nn.Linear(7, 7).requires_grad_(False)
        self.unused = nn.Linear(3, 5)
        self.gain = nn.Parameter(torch.tensor(0.7))
        self.head = nn.Linear(7, 11, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, batch, embedded=None):
        tokens = torch.randint(11, (2, 5), generator=batch.generator()).to(DEVICE)
        x = self.frozen(self.embed(tokens) if embedded is None else embedded)
        for block in self.blocks:
            x = block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant)
        logits = self.head(x * self.gain).float()
        return nn.functional.cross_entropy(logits.flatten(0, 1), tokens.roll(1, 1).flatten())


def other_start():
    model = Net()
    with torch.no_grad():
        for param in model.parameters():
            param.add_(1)
    return model


class Batch(tuple):
    """Stands for the data of micro-batch `number` on `rank`. Models draw it themselves, and may branch on it."""

    number = property(lambda self: self[0])
    rank = property(lambda self: self[1])

    def generator(self):
        return torch.Generator().manual_seed(1000 * self.number + self.rank)

    def randn(self, *shape, dtype=torch.float32):
        return torch.randn(*shape, generator=self.generator()).to(DEVICE, dtype)


def batch(number):
    return Batch((number, rank()))


def seeded(make_model):
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        return make_model()


def sgd(params):
    return torch.optim.SGD(params, lr=0.1, momentum=0.5)


@dataclasses.dataclass(frozen=True)
class Setup:
    stage: int
    precision: str = "fp32"
    gas: int = 1
    offload: bool = False
    fp32_accumulation: bool = False
    sync: str | None = None
    clip: float = 0.0
    bucket: int = 150
    persist_below: int = 10

    def __str__(self):
        changed = (field.name for field in dataclasses.fields(self)[2:] if getattr(self, field.name) != field.default)
        return "-".join([f"z{self.stage}", self.precision, *(f"{name}={getattr(self, name)}" for name in changed)])

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def config(self, zero=None, ext=None, **extra):
        config = {
            "train_micro_batch_size_per_gpu": 2,
            "gradient_accumulation_steps": self.gas,
            "gradient_clipping": self.clip,
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,
            "zero_optimization": {
                "stage": self.stage,
                "reduce_bucket_size": self.bucket,
                "stage3_param_persistence_threshold": self.persist_below,
                "stage3_prefetch_bucket_size": 200,
                "stage3_max_reuse_distance": 300,
            },
            "deepspeed_ext": {
                "kernels": "native",
                **EXTRA_SETTINGS,
                **({"sync": self.sync} if self.sync else {}),
                **(ext or {}),
            },
        }
        if self.precision != "fp32":
            config[self.precision] = {"enabled": True}
        if self.precision == "fp16":
            config["fp16"]["initial_scale_power"] = 7
        if self.fp32_accumulation:
            config["data_types"] = {"grad_accum_dtype": "fp32"}
        if self.offload:
            config["zero_optimization"]["offload_optimizer"] = {"device": "cpu"}
            if self.stage == 3:
                config["zero_optimization"]["offload_param"] = {"device": "cpu"}
        config["zero_optimization"].update(zero or {})
        return config | extra

    def engine(self, make_model=Net, make_optimizer=sgd, stock=False, zero_init=False, mpu=None, **config):
        config = self.config(**config)
        if zero_init:
            with deepspeed.zero.Init(config_dict_or_path=config, dtype=DTYPES[self.precision]):
                model = make_model()
            for name, value in seeded(make_model).state_dict().items():
                own = model.state_dict(keep_vars=True)[name]
                with deepspeed.zero.GatheredParameters(own, modifier_rank=0):  # one at a time, for NVMe's few buffers
                    own.data.copy_(value)
        else:
            model = seeded(make_model)
        optimizer, groups.mpu = make_optimizer and make_optimizer(model.parameters()), mpu or groups.mpu
        return initialize(stock, model=model, optimizer=optimizer, mpu=mpu, config=config)

    def twin(self, make_model=Net, make_optimizer=sgd):
        return Twin(self, seeded(make_model), make_optimizer)


EVERY_LAYOUT = [
    *(Setup(stage, precision) for stage in STAGES for precision in DTYPES),
    *(Setup(stage, "bf16", fp32_accumulation=True) for stage in (1, 2, 3)),
    Setup(1, "fp16", fp32_accumulation=True),
    *(Setup(stage, precision, offload=True) for stage in (1, 2, 3) for precision in ("fp32", "fp16")),
]
# One of each way to store gradients, with a loss scale among them.
EACH_STORAGE = [
    *(Setup(stage) for stage in STAGES),
    Setup(0, "fp16"),
    Setup(1, "bf16", fp32_accumulation=True),
    Setup(2, "fp16", offload=True),
    Setup(3, "fp16", offload=True),
]


class FewerRanks:
    """An `mpu` under which the last rank trains by itself, and the others together."""

    def __init__(self):
        last = world_size() - 1
        self.alone = [dist.new_group([other]) for other in range(world_size())][rank()]
        together = dist.new_group(list(range(last)))
        self.group = self.alone if rank() == last else together

    def get_data_parallel_group(self):
        return self.group

    def get_data_parallel_world_size(self):
        return dist.get_world_size(self.group)

    def get_data_parallel_rank(self):
        return dist.get_rank(self.group)

    def get_model_parallel_group(self):
        return self.alone

    def get_model_parallel_world_size(self):
        return 1

    def get_model_parallel_rank(self):
        return 0


def initialize(stock=False, **arguments):
    engine, *_ = (deepspeed if stock else deepspeed_ext).initialize(**arguments)
    _engines.append(engine)
    return engine


def destroy_engines():
    while _engines:
        _engines.pop().destroy()


def copy_of(model):
    """`deepcopy`, which is slow at each module's dozen empty tables of hooks unless it is handed their copies."""
    tables = (value for module in model.modules() for value in vars(module).values())
    return copy.deepcopy(model, {id(t): t.copy() for t in tables if type(t) is collections.OrderedDict and not t})


class Twin:
    """One plain PyTorch process that runs every rank's micro-batches, with fp32 master weights."""

    def __init__(self, setup, model, make_optimizer=sgd):
        self.setup = setup
        self.model = model.to(DEVICE)
        for param in model.parameters():
            param.data = param.data.to(DTYPES[setup.precision]).float()
        self.params = dict(model.named_parameters())
        self.start = {name: param.detach().clone() for name, param in self.params.items()}
        self.optimizer = make_optimizer(self.params.values())

    def backward(self, number, ranks=None, loss_of=lambda model, data: model(data), divisor=None):
        ranks = range(world_size()) if ranks is None else ranks
        loss_scale = 128 if self.setup.precision == "fp16" else 1
        for other in ranks:
            worker = copy_of(self.model)
            for param in worker.parameters():
                param.data = param.data.to(DTYPES[self.setup.precision])
            (loss_of(worker, Batch((number, other))) * loss_scale / (divisor or self.setup.gas)).backward()
            for name, param in worker.named_parameters():
                if param.grad is not None:
                    self.params[name].grad = self.grad(name) + param.grad.to_dense().float() / loss_scale / len(ranks)

    def grad(self, name):
        param = self.params[name]
        return torch.zeros_like(param) if param.grad is None else param.grad

    def grads(self):
        return {name: self.grad(name) for name, param in self.params.items() if param.requires_grad}

    def step(self):
        self.norm = torch.nn.utils.clip_grad_norm_(self.params.values(), self.setup.clip or torch.inf).item()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def train(self, updates, start=0):
        for number in range(start, start + updates * self.setup.gas):
            self.backward(number)
            if (number - start + 1) % self.setup.gas == 0:
                self.step()
        return self

    def assert_grads(self, grads, slack=1):
        assert_close(dict(grads), self.grads(), self.setup.precision, slack)

    def assert_weights(self, engine):
        expected = {name: param.detach() for name, param in self.params.items()}
        assert_trained_to(engine, expected, self.start, self.setup.precision)


def micro_step(engine, number):
    engine.backward(engine(batch(number)))
    engine.step()


def train(engine, updates, start=0):
    for number in range(start, start + updates * engine.gradient_accumulation_steps()):
        micro_step(engine, number)
    return engine


@torch.no_grad()
def weights(engine):
    return {name: deepspeed_ext.full_param(param).float().clone() for name, param in engine.module.named_parameters()}


def is_whole(param):
    """Also where the program cannot tell, because this counts memory."""
    weight = getattr(param, "zero_weight", None)
    return param.ds_status.name == "AVAILABLE" or (weight is not None and weight.whole is not None)


def masters_by_parameter(optimizer):
    if isinstance(optimizer, ExtendedOptimizer):  # whose `safe_*` calls would add what has been written to the weights
        masters = optimizer._stage.masters
        for param, part in masters.parts.items():
            with masters.in_memory(part.flat, write=False):
                whole = gather_one(part.layout, part.of(masters.flats[part.flat]), DEVICE)
            yield param, whole
    elif isinstance(optimizer, FP16_UnfusedOptimizer):
        for group, masters in zip(optimizer.fp16_groups, optimizer.fp32_groups, strict=True):
            yield from zip(group, masters, strict=True)
    elif isinstance(optimizer, FP16_Optimizer):
        for group, flat in zip(optimizer.fp16_groups, optimizer.fp32_groups_flat, strict=True):
            yield from zip(group, flat.split([param.numel() for param in group]), strict=True)
    elif isinstance(optimizer, DeepSpeedZeroOptimizer):  # whose `safe_*` calls misread round-robin partitions
        for index, group in enumerate(optimizer.bit16_groups):
            partition = optimizer.single_partition_of_fp32_groups[index].detach().cpu()
            flat = torch.cat(from_all_ranks(partition, optimizer.real_dp_process_group[index]))
            yield from ((param, flat[param.storage_offset() :][: param.numel()]) for param in group)


@torch.no_grad()
def master_weights(engine):
    """The fp32 copies that the optimizer updates, where it has them."""
    masters, result = dict(masters_by_parameter(engine.optimizer)), weights(engine)
    for name, param in engine.module.named_parameters():
        if result[name].numel():
            master = masters.get(param) if masters else safe_get_full_fp32_param(param)
            result[name] = result[name] if master is None else master.to(DEVICE, copy=True).view_as(result[name])
    return result


def assert_trained_to(engine, expected, start, precision):
    """In 16 bits a share of a weight can exceed its whole update, so the updates since `start` are compared too."""
    visible = weights(engine)
    assert_close(visible, expected, precision)
    if precision != "fp32":
        dtypes = {name: p.dtype for name, p in engine.module.named_parameters()}
        masters = visible if set(dtypes.values()) == {torch.float32} else master_weights(engine)
        assert_identical(visible, {name: master.to(dtypes[name]).float() for name, master in masters.items()})
        assert_close(*({name: end[name] - start[name] for name in end} for end in (masters, expected)), precision)


def assert_close(actual, expected, precision="fp32", slack=1):
    """Relative to each tensor's largest element, with a floor for tensors that are all rounding noise."""
    assert list(actual) == list(expected)
    overall = max((tensor.abs().max().item() for tensor in expected.values() if tensor.numel()), default=0)
    for name, tensor in expected.items():
        largest = max(tensor.abs().max().item() if tensor.numel() else 0, 0.05 * overall)
        tolerance = slack * TOLERANCE[precision] * largest
        torch.testing.assert_close(actual[name], tensor, rtol=0, atol=tolerance, msg=lambda m, n=name: f"{n}: {m}")


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_ours_ran(engine):
    reducer = engine._training.window.reducer
    assert reducer.buckets_reduced > 0 and reducer.kernels.native


def from_all_ranks(value, group=None):
    values = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values


class Traffic(TorchDispatchMode):
    """Counts the real collectives that carry floating-point data, and their elements."""

    def __init__(self):
        super().__init__()
        self.calls = self.elements = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "c10d":
            tensors = [leaf for leaf in torch.utils._pytree.tree_leaves(args) if isinstance(leaf, torch.Tensor)]
            if data := [tensor.numel() for tensor in tensors if tensor.is_floating_point()]:
                self.calls += 1
                self.elements += max(data)
        return operator(*args, **(kwargs or {}))


@contextlib.contextmanager
def native_collectives():
    """The branch that NCCL takes, on gloo."""
    uses_sends = CommGroup.uses_sends
    CommGroup.uses_sends = lambda self, tensor: False
    try:
        yield
    finally:
        CommGroup.uses_sends = uses_sends


def skip_unless_deepspeed_has(zero_options):
    if is_before("0.19.8") and (unknown := zero_options.keys() & {"parameter_alignment", "compute_grad_norm"}):
        pytest.skip(f"{unknown} needs a later DeepSpeed")
