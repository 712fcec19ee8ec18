"""A lazy weight or gradient acts as a real tensor: it follows its storage, all code reads it, and no write is lost."""

import copy
import ctypes
import gc
import io
import os
import pickle
import threading
from multiprocessing.reduction import ForkingPickler

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed.utils import safe_get_full_grad, safe_set_full_grad
from harness import (
    DEVICE,
    Net,
    Setup,
    Traffic,
    assert_close,
    assert_identical,
    batch,
    initialize,
    micro_step,
    rank,
    seeded,
    sgd,
    train,
    weights,
)
from torch import nn
from torch.nn.utils import clip_grad_value_

import deepspeed_ext
from deepspeed_ext.errors import DeepSpeedExtError, NonFiniteError, UnsupportedError

pytestmark = [pytest.mark.ranks(2), pytest.mark.filterwarnings("error:deepspeed_ext")]
on_cpu = pytest.mark.skipif(DEVICE.type != "cpu", reason="works on the host's addresses or kernels")


def trained(setup=None, make_model=Net):
    setup = setup or Setup(3)
    return train(setup.engine(make_model), 1), setup.twin(make_model).train(1)


def after_backward(setup, **config):
    engine, twin = setup.engine(**config), setup.twin()
    engine.backward(engine(batch(0)))
    twin.backward(0)
    return engine, twin


@pytest.fixture
def patched():
    deepspeed_ext.patch()
    yield
    deepspeed_ext.unpatch()


# It follows its storage


@pytest.mark.parametrize("stage", [2, 3])
def test_the_ema_swap(stage):
    engine, twin = trained(Setup(stage))
    shadows = [torch.full(param.shape, 0.1, device=DEVICE) for param in engine.parameters()]
    losses = []
    for model in (engine.module, twin.model):
        backups = [param.data for param in model.parameters()]
        for param, shadow in zip(model.parameters(), shadows, strict=True):
            param.data = shadow
        with torch.no_grad():
            losses.append(model(batch(9)).item())
        for param, backup in zip(model.parameters(), backups, strict=True):
            param.data = backup
    assert losses[0] == pytest.approx(losses[1])
    twin.train(1, start=1).assert_weights(train(engine, 1, start=1))
    assert all(shadow.eq(0.1).all() for shadow in shadows)


def test_a_write_to_a_tensor_that_was_assigned_is_not_lost_in_silence():
    engine, _ = trained()
    engine.module.embed.weight.data = given = torch.ones(11, 7, device=DEVICE)
    given.mul_(2)
    with pytest.raises(UnsupportedError, match=r"assigned to the \.data of embed\.weight"):
        engine(batch(0))


def test_two_gradients_change_places():
    engine, twin = after_backward(Setup(2))
    for model in (engine.module, twin.model):
        first, second = (block.up.weight for block in model.blocks)
        first.grad, second.grad = second.grad, first.grad
    engine.step(), twin.step()
    twin.assert_weights(engine)


# All code reads it


class Wrapping(nn.Parameter):
    def __new__(cls, data):
        return torch.Tensor._make_subclass(cls, data, False)  # as bitsandbytes does


def by_set_data(weight):
    other = nn.Parameter(torch.zeros(1, device=DEVICE))
    other.data = weight.data
    return other


READERS = {
    "torch.tensor": lambda w: torch.tensor(w),
    "func.grad": torch.func.grad(lambda w: w.pow(3).sum()),
    "vmap": torch.vmap(lambda row: row.cumsum(0)),
    "a subclass": Wrapping,
    "Parameter": nn.Parameter,
    "set_data": by_set_data,
    "a flattened slice": lambda w: w[:, :3].flatten(),
    "as_strided": lambda w: w.as_strided((3, 2), (7, 2), 1),
    "a view changed in place": lambda w: w.detach().t_(),
    "compiled": torch.compile(lambda w: (w * 2).sin(), backend="aot_eager"),
}
if DEVICE.type == "cpu":
    READERS["another process"] = lambda w: pickle.loads(ForkingPickler.dumps(w.detach()))
    READERS["reduce_tensor"] = lambda w: (parts := torch.multiprocessing.reductions.reduce_tensor(w.detach()))[0](
        *parts[1]
    )
if hasattr(torch.jit, "script"):
    READERS["TorchScript"] = lambda w: torch.jit.CompilationUnit("def f(w):\n    return w * 2\n").f(w)


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("reader", READERS)
def test_code_that_does_not_ask_gets_true_values(reader):
    engine, twin = trained()
    results = [READERS[reader](model.embed.weight) for model in (engine.module, twin.model)]
    torch.testing.assert_close(*(result.detach() + 0 for result in results))
    twin.train(1, start=1).assert_weights(train(engine, 1, start=1))


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_torch_save_of_a_module_gives_a_plain_model(stage):
    engine, twin = trained(Setup(stage))
    torch.save(engine.module, file := io.BytesIO())
    assert b"deepspeed" not in file.getvalue()
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False).to(DEVICE)
    assert loaded.head.weight is loaded.embed.weight
    assert loaded(batch(9)).item() == pytest.approx(twin.model(batch(9)).item(), rel=1e-5)


def test_addresses_tell_weights_apart_and_keep_no_copies():
    def held_bytes():
        plain = (each for each in gc.get_objects() if type(each) is torch.Tensor and each.shape == (40, 40))
        return sum(each.nbytes for each in plain if each.untyped_storage().data_ptr() < 1 << 62)

    engine = Setup(3).engine(lambda: nn.Sequential(*(nn.Linear(40, 40) for _ in range(12))))
    before, model = held_bytes(), engine.module
    sizes = {param.data_ptr(): param.numel() for param in model.parameters()}
    assert sum(sizes.values()) == 12 * 41 * 40 and held_bytes() - before <= 4 * 40 * 40 * 4
    assert model[0].weight.data_ptr() in sizes and model[0].weight.data_ptr() == model[0].weight.T.data_ptr()


class Storing(nn.Linear):
    def forward(self, x):
        self.stored = (x @ self.weight.T).tanh() @ self.weight
        return x.detach().requires_grad_()


class WithStoredLoss(nn.ModuleList):
    def __init__(self):
        super().__init__(nn.Sequential(nn.Linear(6, 6), nn.LayerNorm(6), Storing(6, 6)) for _ in range(3))

    def forward(self, data):
        for block in self:
            block(data.randn(2, 6))
        return sum(vars(block[2]).pop("stored").square().mean() for block in self)


def test_a_loss_from_a_tensor_that_a_block_has_stored():
    setup = Setup(3, persist_below=0)
    engine = setup.engine(WithStoredLoss, zero={"stage3_max_reuse_distance": 0})
    setup.twin(WithStoredLoss).train(4).assert_weights(train(engine, 4))


def test_casts_and_collectives_after_zero_init(patched):
    config = Setup(3, "bf16").config()
    with deepspeed.zero.Init(config_dict_or_path=config):
        model = nn.Sequential(nn.Linear(5, 6), nn.Linear(6, 4))
    before = copy.deepcopy(model.state_dict())
    with Traffic() as traffic:
        model[1].float()
        model.cpu().to(DEVICE)
    assert traffic.calls == 0 and model[1].weight.dtype == torch.float32
    model[0].bias.data = model[0].bias.data.float()
    dist.broadcast(model[0].bias.data, 0)
    dist.all_reduce(model[1].bias.data)
    before["1.bias"] *= 2
    assert_identical({n: p.detach().bfloat16().clone() for n, p in model.named_parameters()}, dict(before))
    assert model[1](torch.ones(6, device=DEVICE)).dtype == torch.float32


def test_zero_init_without_a_config(patched):
    with deepspeed.zero.Init(dtype=torch.float32):
        layer = nn.Linear(5, 6)
    assert layer.weight.shape == (6, 5) and 0 < layer.weight.abs().max() < 1


# No write is lost


class Clamping(nn.Linear):
    def forward(self, x):
        self.write(self)
        return super().forward(x)


IN_FORWARD = {
    "through data": lambda self: self.weight.data.clamp_(-0.1, 0.1),
    "through a view's data": lambda self: self.weight[1:].data.clamp_(-0.1, 0.1),
    "assignment": lambda self: setattr(self.weight, "data", self.weight.data.clamp(-0.1, 0.1)),
    "no_grad": torch.no_grad()(lambda self: self.bias.clamp_(min=0)),
}


class Writing(nn.ModuleList):
    def __init__(self):
        super().__init__(Clamping(12, 12) for _ in range(3))

    def forward(self, data):
        x = data.randn(2, 12)
        for layer in self:
            x = layer(x).tanh()
        return x.square().sum()


@pytest.mark.parametrize("write", IN_FORWARD)
@pytest.mark.parametrize("setup", [Setup(3), Setup(3, offload=True), Setup(3, persist_below=999), Setup(2)], ids=str)
def test_a_write_in_forward(write, setup, monkeypatch):
    monkeypatch.setattr(Clamping, "write", staticmethod(IN_FORWARD[write]), raising=False)
    engine, twin = setup.engine(Writing), setup.twin(Writing)
    for number in range(4):
        micro_step(engine, number)
        with torch.no_grad():
            twin.model(batch(0))  # the twin's backward runs on copies
        twin.train(1, start=number)
    twin.assert_weights(engine)


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_an_embedding_renormalizes_the_rows_that_any_rank_looks_up(stage):
    def make_model():
        return nn.Sequential(nn.Embedding(12, 5, max_norm=1), nn.Linear(5, 1))

    engine, plain = Setup(stage).engine(make_model), seeded(make_model).to(DEVICE)
    optimizer = sgd(plain.parameters())
    for number in range(3):
        rows = torch.tensor([[number, 11 - number], [6 + number, 5 - number]], device=DEVICE)
        engine.backward(engine(rows[rank()]).square().mean())
        plain(rows).square().mean().backward()
        engine.step(), optimizer.step(), optimizer.zero_grad()
    assert_close(weights(engine), dict(plain.named_parameters()))


@on_cpu
@pytest.mark.parametrize("of", ["weight", "gradient"])
def test_a_write_through_an_address(of):
    engine, twin = after_backward(Setup(3))
    for model in (engine.module, twin.model):
        tensors = [block.up.weight if of == "weight" else block.up.weight.grad for block in model.blocks]
        for address in [tensor.data_ptr() for tensor in tensors]:
            ctypes.memset(address + 4 * 30, 0, 4 * 40)
    engine.step(), twin.step()
    twin.assert_weights(engine)


@pytest.mark.parametrize("name", ["embed.weight", "blocks.0.norm.weight"])
@pytest.mark.parametrize("in_a_block", [False, True])
def test_one_rank_reads_and_then_all_write(name, in_a_block):
    engine, twin = trained()
    weight = engine.module.get_parameter(name)
    with deepspeed.zero.GatheredParameters(weight):
        pass
    if rank() == 0:
        assert weight.norm().item() == pytest.approx(twin.params[name].norm().item())
    missing = [weight] if in_a_block and weight.ds_status.name == "NOT_AVAILABLE" else []  # as TRL chooses
    with deepspeed.zero.GatheredParameters(missing, modifier_rank=0):
        for each in (weight, twin.params[name]):
            each.data.clamp_(max=0.5)
    twin.train(1, start=1).assert_weights(train(engine, 1, start=1))


@pytest.mark.parametrize("of", ["weight", "gradient"])
def test_writes_row_by_row_gather_once(of):
    engine = Setup(3).engine(lambda: nn.Linear(20, 30))
    engine.backward(engine(batch(0).randn(2, 20)).sum())
    matrix = engine.module.weight.data if of == "weight" else engine.module.weight.grad
    with Traffic() as traffic:
        for row in range(30):
            matrix[row] = row
    assert traffic.elements <= 3 * 600
    assert matrix[:, 3].tolist() == list(range(30))


def test_a_loop_of_norms_measures_once():
    engine, twin = after_backward(Setup(2))
    with Traffic() as traffic:
        norms = {name: p.grad.norm().item() for name, p in engine.module.named_parameters() if p.grad is not None}
    assert norms == pytest.approx({name: p.grad.norm().item() for name, p in twin.params.items() if p.grad is not None})
    assert traffic.calls <= 2


def test_an_addition_after_none():
    engine, twin = after_backward(Setup(2))
    with engine.probe("embed.weight") as probe:
        engine.backward(engine(batch(0)))
    engine.module.embed.weight.grad = None
    engine.grads.add(probe.grads)
    engine.step(), twin.step()
    twin.assert_weights(engine)


# With a loss scale


@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize("edit", ["clip", "assign"])
def test_an_edit_does_not_hide_an_overflow(stage, edit):
    engine = Setup(stage, "fp16").engine()
    before = weights(engine)
    engine.backward(engine(batch(0)) * 1e6)
    for param in filter(lambda param: param.grad is not None, engine.parameters()):
        if edit == "assign":
            param.grad = param.grad.nan_to_num().clamp(-1, 1)
        else:
            param.grad.nan_to_num_()
            clip_grad_value_(param, 1)
    engine.step()
    assert_identical(weights(engine), before)


@pytest.mark.parametrize("stage", [1, 3])
def test_a_gradient_that_is_assigned_before_any_backward(stage):
    engine, twin = Setup(stage, "fp16").engine(), Setup(stage, "fp16").twin()
    for model in (engine.module, twin.model):
        model.embed.weight.grad = torch.full_like(model.embed.weight, 0.5)
    engine.step(), twin.step()
    twin.assert_weights(engine)


@pytest.mark.parametrize("stage", [2, 3])
def test_the_safe_functions_keep_their_loss_scale(stage):
    (engine, _), (stock, _) = after_backward(Setup(stage, "fp16")), after_backward(Setup(stage, "fp16"), stock=True)
    ours, theirs = (safe_get_full_grad(each.module.embed.weight) for each in (engine, stock))
    assert_close({"": ours.float()}, {"": theirs.float()}, "fp16")
    safe_set_full_grad(engine.module.embed.weight, 2 * ours)
    torch.testing.assert_close(engine.module.embed.weight.grad * 128, 2 * ours)


# After a failure


def test_the_gradients_are_there_after_a_nan_has_raised():
    engine = Setup(2).engine(ext={"on_nonfinite": "raise"})
    engine.backward(engine(batch(0)) * torch.inf)
    with pytest.raises(NonFiniteError):
        engine.step()
    assert not engine.module.embed.weight.grad.isfinite().all()


def test_a_second_initialize_that_fails_leaves_the_first_engine_its_weights():
    engine, twin = trained()
    with pytest.raises(DeepSpeedExtError):
        initialize(
            model=engine.module, config=Setup(3).config(zero={"zero_quantized_weights": True}, ext={"sync": "step"})
        )
    assert_close({name: p.detach().clone() for name, p in engine.module.named_parameters()}, twin.params)
    twin.train(1, start=1).assert_weights(train(engine, 1, start=1))


def test_a_second_thread_is_refused_while_the_first_trains_and_served_while_it_waits():
    (engine, twin), outcomes = trained(), []

    def read():
        try:
            outcomes.append(engine.module.embed.weight.detach().clone())
        except UnsupportedError as error:
            outcomes.append(str(error))

    (thread := threading.Thread(target=read)).start()
    while not outcomes:
        sum(range(1000))
    thread.join()
    (thread := threading.Thread(target=read)).start()
    thread.join()
    assert "second thread" in outcomes[0]
    assert_close({"": outcomes[1]}, {"": twin.params["embed.weight"]})
    twin.train(1, start=1).assert_weights(train(engine, 1, start=1))


@on_cpu
def test_a_forked_worker_is_refused():
    engine, twin = trained()
    if (child := os.fork()) == 0:
        try:
            engine.module.embed.weight.sum()
        except UnsupportedError:
            os._exit(7)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    twin.train(1, start=1).assert_weights(train(engine, 1, start=1))


@pytest.mark.parametrize("setup", [Setup(2), Setup(3), Setup(3, "bf16", offload=True)], ids=str)
def test_a_kept_state_dict_follows_the_weights_through_checkpoints(setup, shared_path):
    engine = setup.engine()
    kept = engine.module.state_dict()
    for call in (engine.save_checkpoint, engine.load_checkpoint):
        call(shared_path)
        expected = weights(train(engine, 1))
        assert_identical({name: kept[name].float().clone() for name in expected}, expected)
    setup.twin().train(1).assert_weights(engine)
