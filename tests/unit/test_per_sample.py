"""`engine.per_sample` on real ranks. tests/local/test_per_sample_layers.py has the kinds of layers."""

import copy

import deepspeed
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from harness import (
    DEVICE,
    DTYPES,
    EVERY_LAYOUT,
    TOLERANCE,
    Batch,
    Net,
    Setup,
    Traffic,
    assert_identical,
    assert_ours_ran,
    batch,
    rank,
    seeded,
    weights,
    world_size,
)
from language_models import llama, qwen3_moe
from torch.utils.checkpoint import checkpoint

import deepspeed_ext
from deepspeed_ext.compat.names import is_before
from deepspeed_ext.errors import ArgumentError, RankMismatchError, UnsupportedError, WindowError

slow = pytest.mark.slow


class Tokens(Net):
    """Takes its tokens as an input, and has positions that the batch shares."""

    def __init__(self, run=lambda block, x: block(x)):
        super().__init__()
        self.run, self.positions = run, torch.nn.Embedding(5, 7)

    def forward(self, tokens, skips=False):
        x = self.frozen(self.embed(tokens) + self.positions(torch.arange(5, device=tokens.device)[None]))
        for block in [*self.blocks, self.blocks[0]][skips : 3 - skips]:
            x = self.run(block, x)
        return self.head(x * self.gain)


def tokens_of(data):
    """Ranks have batches of different sizes, one of them that of the sequence."""
    return torch.randint(11, ((5, 3, 1, 2)[data.rank % 4], 5), generator=data.generator()).to(DEVICE)


def losses(model, tokens, **options):
    output = model(tokens, **options)
    logits = getattr(output, "logits", output).float()
    return F.cross_entropy(logits.mT, tokens.roll(1, 1), reduction="none").mean(1)


def by_loop(model, setup, inputs, loss_of=losses):
    """By name, all samples' whole gradients."""
    model = copy.deepcopy(model).to(DEVICE, DTYPES[setup.precision])
    params, rows = {name: param for name, param in model.named_parameters() if param.requires_grad}, []
    for row in inputs:
        model.zero_grad()
        (128 * loss_of(model, row[None]).sum()).backward()
        rows.append([torch.zeros_like(p).float() if p.grad is None else p.grad.float() / 128 for p in params.values()])
    return {
        name: torch.stack(column).flatten(1) if column[0].ndim else torch.stack(column)[:, None]
        for name, column in zip(params, zip(*rows, strict=True), strict=True)
    }


def assert_samples(samples, each, precision="fp32", against=None):
    total = torch.cat(list(each.values()), 1).norm(dim=1)
    close = {"rtol": 0, "atol": TOLERANCE[precision] * total.max().item()}
    torch.testing.assert_close(samples.norms(), {name: grads.norm(dim=1) for name, grads in each.items()}, **close)
    torch.testing.assert_close(samples.global_norm(), total, **close)
    if against is not None:
        dots = {name: each[name] @ whole.flatten() for name, whole in against.items()}
        close["atol"] *= against.norm
        torch.testing.assert_close({name: samples.dot(name) for name in dots}, dots, **close)
        torch.testing.assert_close(samples.dot(), sum(dots.values()), **close)


class Wholes(dict):
    def __init__(self, grads):
        super().__init__(grads.items())
        self.norm = grads.global_norm()


def target_of(engine, select=None, loss_of=losses, inputs=None, **options):
    select = select or [param for param in engine.module.parameters() if param.requires_grad]
    with engine.probe(select, **options) as probe:
        engine.backward(loss_of(engine, tokens_of(batch(9)) if inputs is None else inputs).mean())
    return probe.grads


QUICK = [Setup(0, "fp16"), Setup(2, "bf16"), Setup(3)]


@pytest.mark.parametrize(
    "setup", [each if each in QUICK else pytest.param(each, marks=slow) for each in EVERY_LAYOUT], ids=str
)
def test_a_window_of_norms_and_dot_products_leaves_training_alone(setup):
    setup = setup.but(gas=2)
    engine, plain = setup.engine(Tokens), setup.engine(Tokens)
    target, inputs = target_of(engine), [tokens_of(batch(number)) for number in range(2)]
    with engine.per_sample(against=target) as samples:
        for tokens in inputs:
            engine.backward(losses(engine, tokens).sum())
            engine.step()
    for tokens in inputs:
        plain.backward(losses(plain, tokens).sum())
        plain.step()
    assert_samples(samples, by_loop(seeded(Tokens), setup, torch.cat(inputs)), setup.precision, Wholes(target))
    assert_identical(weights(engine), weights(plain))
    assert_ours_ran(engine)


RUNS = {
    "reentrant": lambda block, x: checkpoint(block, x, use_reentrant=True),
    "not reentrant": lambda block, x: checkpoint(block, x, use_reentrant=False),
    "DeepSpeed's": lambda block, x: deepspeed.checkpointing.checkpoint(block, x),
}


@pytest.mark.parametrize("stage", [3, pytest.param(2, marks=slow)])
@pytest.mark.parametrize("run", RUNS)
@pytest.mark.ranks(2)
def test_checkpoints_in_training_and_in_a_probe(run, stage):
    if run == "DeepSpeed's" and is_before("0.19.8") and DEVICE.type == "cpu":
        pytest.skip("this DeepSpeed's checkpoint() needs a device with streams")
    engine, tokens = Setup(stage).engine(lambda: Tokens(RUNS[run]), zero_init=stage == 3), tokens_of(batch(0))
    target, each = target_of(engine), by_loop(seeded(Tokens), Setup(stage), tokens)
    with engine.probe("gain") as probe, engine.per_sample(against=target) as probed:
        engine.backward(losses(engine, tokens).sum())
    with engine.per_sample(against=target) as trained:
        engine.backward(losses(engine, tokens).sum())
    for samples in (probed, trained):
        assert_samples(samples, each, against=Wholes(target))
    assert probe.grads.norms() == pytest.approx(engine.grads.norms("gain"))


@pytest.mark.parametrize(
    "setup", [Setup(3, "fp16"), *(pytest.param(Setup(s, "fp16"), marks=slow) for s in (0, 2))], ids=str
)
def test_however_backward_is_started(setup):
    engine, tokens = setup.but(gas=4).engine(Tokens), tokens_of(batch(0))
    with engine.per_sample() as samples:
        engine.scale(losses(engine, tokens).sum()).backward()
        engine.backward(losses(engine, tokens).sum(), scale_wrt_gas=False)
        with engine.probe():
            engine.backward(losses(engine, tokens).sum())
        with engine.no_sync():
            engine.backward(losses(engine, tokens).sum())
    assert_samples(samples, by_loop(seeded(Tokens), setup, tokens.repeat(3, 1)), "fp16")


def gpt2():
    dropouts = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    sizes = {"vocab_size": 11, "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 8, "use_cache": False}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **dropouts, bos_token_id=0, eos_token_id=0))


ENCODER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
ENCODER |= {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
MODELS = {
    "llama": lambda: llama(tie_word_embeddings=True),
    "gpt2": gpt2,
    "bert": lambda: transformers.BertForMaskedLM(transformers.BertConfig(**ENCODER, vocab_size=11)),
    "vit": lambda: transformers.ViTForImageClassification(
        transformers.ViTConfig(**ENCODER, image_size=8, patch_size=4)
    ),
    "lora": lambda: peft.get_peft_model(
        llama(), peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    ),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "variant", ["plain", *(pytest.param(each, marks=slow) for each in ("checkpointed", "autocast"))]
)
@pytest.mark.parametrize("kind", [kind if kind == "gpt2" else pytest.param(kind, marks=slow) for kind in MODELS])
def test_hugging_face_models_on_stage_3(kind, variant):
    def make_model():
        model = MODELS[kind]()
        if variant == "checkpointed":
            model.gradient_checkpointing_enable({"use_reentrant": False})
        return model

    extra = {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}} if variant == "autocast" else {}
    engine, inputs, loss_of = Setup(3, bucket=2000).engine(make_model, **extra), tokens_of(batch(0)), losses
    if kind == "vit":
        inputs, loss_of = batch(0).randn(5, 3, 8, 8), lambda model, x: model(x).logits.float().log_softmax(1)[:, 0]
    target = target_of(engine, None, loss_of, inputs.flip(1))
    with engine.per_sample(against=target) as samples:
        engine.backward(loss_of(engine, inputs).sum())
    each = by_loop(seeded(MODELS[kind]), Setup(3), inputs, loss_of)
    assert_samples(samples, each, "bf16" if extra else "fp32", Wholes(target))


class Odd(torch.nn.Module):
    """Modules with no rule, and weights that are used outside their modules."""

    def __init__(self):
        super().__init__()
        self.embed, self.gru = torch.nn.Embedding(11, 8), torch.nn.GRU(8, 8, batch_first=True)
        self.attention, self.prelu = torch.nn.MultiheadAttention(8, 2), torch.nn.PReLU(5)
        self.mix = torch.nn.Parameter(torch.randn(8, 8) / 3)

    def forward(self, tokens):
        x = torch.einsum("btd,de->tbe", self.prelu(self.gru(self.embed(tokens))[0]), self.mix)
        return self.attention(x, x, x)[0].transpose(0, 1) @ self.embed.weight.T


@pytest.mark.ranks(2, 3)
def test_the_general_fallback_finds_the_weights_whole():
    def loss_of(model, tokens):
        mix = deepspeed_ext.full_param(getattr(model, "module", model).mix)
        return losses(model, tokens) * mix.square().mean()

    engine, tokens = Setup(3, persist_below=0).engine(Odd), tokens_of(batch(0))
    with engine.per_sample() as samples:
        engine.backward(loss_of(engine, tokens).sum())
    assert_samples(samples, by_loop(seeded(Odd), Setup(3), tokens, loss_of))


@pytest.mark.ranks(2)
def test_experts_are_refused_by_name_and_training_goes_on():
    engine, tokens = Setup(3, bucket=2000).engine(qwen3_moe), tokens_of(batch(0))
    with engine.per_sample() as samples:
        engine.backward(losses(engine, tokens).sum())
    engine.step()
    with pytest.raises(UnsupportedError, match=r"Qwen3MoeExperts 'model.layers.0.mlp.experts'.*`select`"):
        samples.global_norm()
    each = by_loop(seeded(qwen3_moe), Setup(3), tokens)
    expected = {name: grads.norm(dim=1) for name, grads in each.items() if ".experts." not in name}
    torch.testing.assert_close(samples.norms(list(expected)), expected, rtol=1e-3, atol=1e-5)


@pytest.mark.ranks(2, 3)
def test_ranks_on_different_paths_share_the_gathering_of_against():
    engine, tokens, skips = Setup(2).engine(Tokens), tokens_of(batch(0)), rank() == 1
    target = target_of(engine)
    with engine.probe(), engine.per_sample(against=target) as samples:
        engine.backward(losses(engine, tokens, skips=skips).sum())
    each = by_loop(seeded(Tokens), Setup(2), tokens, lambda model, row: losses(model, row, skips=skips))
    assert_samples(samples, each, against=Wholes(target))


def test_one_rank_alone_with_no_communication():
    engine, tokens = Setup(1).engine(Tokens), tokens_of(batch(0))
    if rank() == world_size() - 1:
        with Traffic() as traffic:
            target = target_of(engine, "blocks.*", average=False)
            with engine.probe(), engine.per_sample(against=target) as samples:
                losses(engine, tokens).sum().backward()
        each = by_loop(seeded(Tokens), Setup(1), tokens)
        mean = by_loop(seeded(Tokens), Setup(1), tokens_of(Batch((9, rank()))))
        expected = sum(each[name] @ mean[name].mean(0) for name in each if name.startswith("blocks"))
        torch.testing.assert_close(samples.dot(), expected)
        assert traffic.calls == 0


@pytest.mark.ranks(2)
def test_two_engines_in_one_graph():
    def make_first():
        return torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh())

    first, second, x = Setup(2).engine(make_first), Setup(3, gas=2).engine(make_first), batch(0).randn(3, 4)
    with first.per_sample() as early, second.per_sample() as late:
        second.backward(second(first(x)).sum())
    both = torch.nn.Sequential(seeded(make_first), seeded(make_first))
    each = by_loop(both, Setup(0), x, lambda model, row: model(row))
    for number, samples in enumerate((early, late)):
        assert_samples(samples, {name[2:]: grads for name, grads in each.items() if name[0] == str(number)})


@pytest.mark.ranks(2)
def test_bad_calls_are_named_and_lose_nothing():
    engine, other, tokens = Setup(3).engine(Tokens), Setup(0).engine(Tokens), tokens_of(batch(0))
    target, foreign = target_of(engine, "gain"), target_of(other)
    for arguments, error, message in [
        ({"select": "gian"}, ArgumentError, "Did you mean 'gain'"),
        ({"select": "frozen.*"}, ArgumentError, "needs a trainable parameter"),
        ({"against": engine.grads}, ArgumentError, "takes a probe's"),
        ({"against": foreign}, ArgumentError, "another engine"),
        ({"select": "blocks.*", "against": target}, ArgumentError, "no gradient for any"),
        ({"against": [target, target_of(engine)][rank() > 0]}, RankMismatchError, "different calls"),
    ]:
        with pytest.raises(error, match=message), engine.per_sample(**arguments):
            pass
    with engine.probe("gain") as probe, pytest.raises(ArgumentError, match="has ended"):
        engine.per_sample(against=probe.grads).__enter__()
    with engine.per_sample("*", against=target) as samples:
        with pytest.raises(WindowError, match="no samples"):
            samples.norms()
        engine.backward(losses(engine, tokens).sum())
    assert samples.norms()["frozen.weight"] is None and not samples.norms()["unused.weight"].any()
    torch.testing.assert_close(samples.dot(), samples.dot("gain"))
    assert not torch.overrides._get_current_function_mode_stack()


@slow
@pytest.mark.parametrize("setup", [Setup(2), Setup(3)], ids=str)
def test_many_steps_beside_the_monitor_and_a_compiled_module(setup):
    """From the second step on, the ranks replay a schedule, which the gathering of `against` interrupts."""
    engine, plain = setup.engine(Tokens, ext={"monitor": {"path": None, "samples": 2}}), setup.engine(Tokens)
    engine.module.blocks[1].compile(backend="eager")
    target = target_of(engine)
    for number in range(6):
        tokens, model = tokens_of(batch(number)), seeded(Tokens)
        model.load_state_dict(weights(engine), strict=False)
        with engine.per_sample(against=target if number >= 3 else None) as samples:
            engine.backward(losses(engine, tokens).sum())
        plain.backward(losses(plain, tokens).sum())
        engine.step()
        plain.step()
        assert_samples(samples, by_loop(model, setup, tokens), against=Wholes(target) if number >= 3 else None)
    assert_identical(weights(engine), weights(plain))
