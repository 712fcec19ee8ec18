"""Experts, tensor parallelism and pipelines. "Full" is the part that this rank's model holds."""

import deepspeed
import pytest
import torch
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec
from deepspeed.runtime.hybrid_engine import DeepSpeedHybridEngine
from deepspeed.runtime.utils import clip_grad_norm_
from harness import (
    DEVICE,
    DTYPES,
    TOLERANCE,
    Batch,
    Setup,
    assert_close,
    assert_identical,
    assert_ours_ran,
    assert_trained_to,
    batch,
    from_all_ranks,
    initialize,
    master_weights,
    rank,
    seeded,
    sgd,
    train,
    weights,
    world_size,
)
from language_models import llama, mistral, tokens
from torch import nn

from deepspeed_ext import DeepSpeedExtError, full_param

pytestmark = pytest.mark.ranks(2, 4)


class WithExperts(nn.Module):
    """Both experts get every token, so plain PyTorch can say what comes out."""

    def __init__(self, skips=False):
        super().__init__()
        self.skips = skips
        self.first, self.optional, self.last = nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 3)
        self.moe = MoE(
            6, nn.Linear(6, 6), num_experts=2, ep_size=2, k=2, drop_tokens=False, top2_2nd_expert_sampling=False
        )
        with torch.no_grad():
            self.moe.deepspeed_moe.experts.deepspeed_experts[0].weight += 0.1 * (rank() % 2)

    def forward(self, data):
        x = self.moe(self.first(data.randn(1, 4, 6)))[0]
        return self.last(x if self.skips and data.rank == 1 else self.optional(x)).square().mean()


def moe_engine(setup, stock=False, skips=False):
    model = seeded(lambda: WithExperts(skips))
    groups = split_params_into_different_moe_groups_for_optimizer({"params": list(model.parameters()), "name": "all"})
    return initialize(stock, model=model, optimizer=sgd(groups), config=setup.config())


def moe_gradients_in_one_process(engine, number):
    own = {name: weight.cpu() for name, weight in weights(engine).items()}
    copies = [{name: weight.requires_grad_() for name, weight in of_rank.items()} for of_rank in from_all_ranks(own)]
    dense, expert = copies[0], "moe.deepspeed_moe.experts.deepspeed_experts.0"

    def linear(x, name, params=dense):
        return x @ params[f"{name}.weight"].t() + params[f"{name}.bias"]

    for other in range(world_size()):
        x = linear(Batch((number, other)).randn(1, 4, 6).cpu(), "first")
        gates = (x @ dense["moe.deepspeed_moe.gate.wg.weight"].t()).softmax(-1)
        x = sum(gates[..., [index]] * linear(x, expert, copies[index]) for index in range(2))
        x = x if engine.module.skips and other == 1 else linear(x, "optional")
        (linear(x, "last").square().mean() / world_size()).backward()
    return {name: (copies[rank() % 2] if expert in name else dense)[name].grad.to(DEVICE) for name in own}


@pytest.mark.parametrize("setup", [Setup(0), Setup(1), Setup(2), Setup(2, offload=True)], ids=str)
def test_experts(setup):
    engine = moe_engine(setup.but(bucket=20), skips=True)
    for number in range(2):
        expected = moe_gradients_in_one_process(engine, number)
        with engine.probe("*") as probe:
            engine.backward(engine(batch(number)))
        engine.backward(engine(batch(number)))
        for grads in (engine.grads, probe.grads):
            assert_close(dict(grads.items()), expected)
            assert grads.norms() == pytest.approx({name: g.norm().item() for name, g in expected.items()}, rel=1e-4)
        engine.step()
    assert_ours_ran(engine)
    # At stage 0, older releases clip by the mean of the ranks' norms, which is not the model's.
    stock_clips_well = setup.stage > 0 or "expert_tensors" in clip_grad_norm_.__code__.co_varnames
    clipped = setup.but(clip=0.05 if stock_clips_well else 0.0, gas=2)
    assert_close(*(weights(train(moe_engine(clipped, stock), 2)) for stock in (False, True)))


def loss_of(model, data):
    return model(input_ids=tokens(data), labels=tokens(data)).loss


def part_of(whole, shape, index):
    for dim, (size, part) in enumerate(zip(whole.shape, shape, strict=True)):
        whole = whole.narrow(dim, index * part, part) if size != part else whole
    return whole


@pytest.mark.parametrize("setup", [Setup(0), Setup(1), Setup(2), Setup(2, offload=True), Setup(3)], ids=str)
def test_tensor_parallelism(setup):
    setup = setup.but(clip=0.5, bucket=2000)
    engine, twin = setup.engine(llama, tensor_parallel={"autotp_size": 2}), setup.twin(llama)
    replica, index = divmod(rank(), 2)

    def own_parts(wholes, like):
        return {name: part_of(wholes[name].detach(), like[name].shape, index) for name in like}

    for number in range(2):
        engine.backward(loss_of(engine, Batch((number, replica))))
        twin.backward(number, ranks=range(world_size() // 2), loss_of=loss_of)
        grads = dict(engine.grads.items())
        assert grads["model.layers.0.self_attn.v_proj.weight"].shape == (8, 16)
        assert_close(grads, own_parts(twin.grads(), grads))
        engine.step()
        twin.step()
    assert_close(own := weights(engine), own_parts(twin.params, own))
    assert_ours_ran(engine)

    engine.backward(loss_of(engine, Batch((2, replica))))
    engine.grads.set("model.norm.weight", torch.full((16,), torch.nan if index else 0.0))
    engine.step()
    assert {record.rank % 2 for record in engine.grads.nonfinite} == {1}
    assert_identical(weights(engine), own)


def layers():
    return [
        TiedLayerSpec("tied", nn.Linear, 6, 6, bias=False),
        LayerSpec(nn.Linear, 6, 6),
        nn.Tanh(),
        LayerSpec(nn.Linear, 6, 6),
        LayerSpec(nn.Linear, 6, 6),
        TiedLayerSpec("tied", nn.Linear, 6, 6, bias=False),
    ]


def squared_error(outputs, labels):
    return (outputs.float() - labels.float()).square().mean()


def pipeline(setup, stock=False, kind=PipelineModule, specs=layers):
    model = kind(
        specs(),
        num_stages=2,
        loss_fn=squared_error,
        partition_method="uniform",
        seed_layers=True,
        seed_fn=torch.manual_seed,
    )
    return initialize(stock, model=model, optimizer=sgd(model.parameters()), config=setup.config())


def pipeline_batches(setup, update, replica):
    inputs = (
        Batch((update * setup.gas + i, replica)).randn(2, 6, dtype=DTYPES[setup.precision]) for i in range(setup.gas)
    )
    return ((x, x.flip(1)) for x in inputs)


def pipeline_gradients_in_one_process(setup, engine, update):
    of_ranks = from_all_ranks(
        {name: full_param(p).detach().float().cpu() for name, p in engine.module.named_parameters()}
    )
    params = {name: weight.requires_grad_() for of_rank in of_ranks for name, weight in of_rank.items()}
    replicas = world_size() // 2
    for replica in range(replicas):
        for inputs, labels in pipeline_batches(setup, update, replica):
            x = inputs.float().cpu() @ params["tied_modules.tied.weight"].t()
            for layer in (1, 3, 4):
                x = x @ params[f"{layer}.weight"].t() + params[f"{layer}.bias"]
                x = x.tanh() if layer == 1 else x
            (squared_error(x @ params["tied_modules.tied.weight"].t(), labels.cpu()) / replicas / setup.gas).backward()
    return {name: params[name].grad.to(DEVICE) for name, _ in engine.module.named_parameters()}


@pytest.mark.parametrize(
    "setup", [Setup(0), Setup(1), Setup(0, "fp16"), Setup(0, "bf16"), Setup(1, "bf16", fp32_accumulation=True)], ids=str
)
def test_pipelines(setup):
    setup = setup.but(gas=3, clip=0.1)
    engine, seen = pipeline(setup), []
    replica = engine.grid.get_data_parallel_id()
    assert isinstance(engine, deepspeed.PipelineEngine)
    engine.register_step_hook(lambda engine: seen.append(dict(engine.grads.items())))
    for update in range(2):
        expected = pipeline_gradients_in_one_process(setup, engine, update)
        engine.train_batch(pipeline_batches(setup, update, replica))
        assert_close(seen[update], expected, setup.precision)
    assert_ours_ran(engine)
    with pytest.raises(DeepSpeedExtError, match="not available in a pipeline"):
        engine.probe()
    wholes = {
        name: grad for own in from_all_ranks({n: g.cpu() for n, g in expected.items()}) for name, grad in own.items()
    }
    norm = torch.nn.utils.get_total_norm(wholes.values()).item()
    assert float(engine.get_global_grad_norm()) == pytest.approx(norm, rel=TOLERANCE[setup.precision])
    if setup.precision == "bf16" or setup.stage:  # else DeepSpeed never scales the loss, or has the first stage's norm
        stock = pipeline(setup, stock=True)
        start = master_weights(stock)
        for update in range(2):
            stock.train_batch(pipeline_batches(setup, update, replica))
        assert_trained_to(engine, master_weights(stock), start, setup.precision)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("kind", "stage", "stock"), [("layers", 1, False), ("layers", 0, True), ("experts", 0, False), ("experts", 2, True)]
)
def test_the_files_of_layers_and_experts_are_checked_and_resumed(kind, stage, stock, shared_path):
    def start(stock):
        return (pipeline if kind == "layers" else moe_engine)(Setup(stage), stock)

    def update(engine):
        if kind == "experts":
            return train(engine, 1)
        engine.train_batch(pipeline_batches(Setup(stage), 0, 0))
        return engine

    saver, engine = update(start(stock)), start(False)
    saver.save_checkpoint(shared_path, "last")
    path = max((shared_path / "last").glob("layer_*"))
    whole = path.read_bytes()
    at = whole.index(bytes(next(iter(torch.load(path).values())).cpu().untyped_storage()))
    for damage in (1, 0):
        from_all_ranks(None)
        if rank() == 0:
            path.write_bytes(whole[:at] + bytes([whole[at] ^ damage]) + whole[at + 1 :])
        if damage:
            with pytest.raises(DeepSpeedExtError, match=f"{path.name} is .*damaged.*Nothing was loaded"):
                engine.load_checkpoint(shared_path)
    engine.load_checkpoint(shared_path)
    assert_identical(weights(engine), weights(saver))
    assert_close(weights(update(engine)), weights(update(saver)))


def test_dualpipev():
    dualpipev = pytest.importorskip("deepspeed.runtime.pipe.dualpipev", reason="DeepSpeed has it from 0.19.8")
    setup, results = Setup(1, gas=4), []
    for stock in (True, False):
        engine = pipeline(
            setup, stock, dualpipev.DualPipeVModule, lambda: [LayerSpec(nn.Linear, 6, 6) for _ in range(4)]
        )
        for update in range(2):
            engine.train_batch(pipeline_batches(setup, update, engine.grid.get_data_parallel_id()))
        results.append(weights(engine))
    assert_close(*results)
    assert_ours_ran(engine)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [0, 3])
def test_the_hybrid_engine_generates_and_trains_on_its_own_text(stage):
    setup = Setup(stage, gas=2)
    # Not Llama, into which DeepSpeed would inject inference kernels that exist for CUDA only.
    engine, twin = setup.engine(mistral, hybrid_engine={"enabled": True}), setup.twin(mistral)
    assert isinstance(engine, DeepSpeedHybridEngine)
    engine._generate = engine.module.generate  # as after an injection, so that the engine's own `generate` runs

    def generate(model, data):
        model.eval()
        with torch.no_grad():
            generator = getattr(model, "module", model) if data.number % 2 else model
            text = generator.generate(tokens(data), max_new_tokens=3, min_new_tokens=3)
        model.train()
        return text

    def loss_on_own_text(model, data):
        text = generate(model, data)
        return model(input_ids=text, labels=text).loss

    for number in range(4):
        engine.backward(loss_on_own_text(engine, batch(number)))
        twin.backward(number, loss_of=loss_on_own_text)
        twin.assert_grads(engine.grads.items())
        engine.step()
        if number % 2:
            twin.step()
    twin.assert_weights(engine)
    assert_identical(text := generate(engine, batch(9)), generate(twin.model, batch(9)))
    assert text.shape == (2, 9)
    assert_ours_ran(engine)
