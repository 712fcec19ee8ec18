"""The core of `engine.per_sample` in one plain process, against one backward pass per sample."""

import contextlib
import functools
import weakref

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

from deepspeed_ext.errors import ArgumentError, UnsupportedError, WindowError
from deepspeed_ext.gradients.param_index import ParamIndex
from deepspeed_ext.per_sample import products, taps
from deepspeed_ext.per_sample.capture import Capture, Host
from deepspeed_ext.per_sample.results import Findings, Samples

B = 4


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def fallbacks(monkeypatch):
    """The operations that had no rule."""
    names, general = [], taps.pull_back
    monkeypatch.setattr(taps, "pull_back", lambda call, *rest: names.append(call.name) or general(call, *rest))
    return names


@contextlib.contextmanager
def per_sample(model, select=None, against=None, scale=1.0, documents=False):
    index = ParamIndex(model, torch.Tensor.size)
    selected = index.many(select)
    frozen = {id(param) for param in model.parameters() if not param.requires_grad}
    findings = Findings(model, selected, frozen, against, torch.device("cpu"))
    shapes = {name: param.shape for name, param in selected.items() if param.requires_grad}
    reading = against and (lambda: contextlib.nullcontext(against.get))
    with Capture(
        findings, shapes, Host(lambda: scale, against=reading, wants_documents=lambda inputs: documents)
    ).active():
        yield Samples(findings, index.many)


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    params = [(name, param) for name, param in model.named_parameters() if param.requires_grad]
    return {name: torch.zeros_like(p) if p.grad is None else p.grad.to_dense().clone() for name, p in params}


def check(model, losses, select=None, tolerance=1e-4, scale=1.0, alone=None):
    """`losses()` gives one loss for each sample. `alone(i)` runs sample `i` in a batch of its own."""

    def seeded():
        torch.manual_seed(1)
        return losses()

    plain = gradients(model, seeded().sum() * scale)
    each = [gradients(model, alone(i) if alone else seeded()[i]) for i in range(len(seeded()))]
    against = {name: torch.randn(grad.shape) for name, grad in plain.items()}
    with per_sample(model, select, against, scale) as samples:
        ours = gradients(model, seeded().sum() * scale)
    assert all(torch.equal(ours[name], grad) for name, grad in plain.items())
    norms = samples.norms()
    expected = {name: torch.stack([grads[name].float().norm() for grads in each]) for name in norms}
    total = torch.stack(list(expected.values())).norm(dim=0)
    assert total.max() > 0
    for name, values in expected.items():
        close = functools.partial(torch.testing.assert_close, msg=lambda text, name=name: f"{name}: {text}")
        floor = tolerance * (values.max() + 0.02 * total.max())
        close(norms[name], values, rtol=tolerance, atol=floor)
        dots = torch.stack([(grads[name].float() * against[name]).sum() for grads in each])
        close(samples.dot(name), dots, rtol=tolerance, atol=4 * floor)
    torch.testing.assert_close(samples.global_norm(), total, rtol=tolerance, atol=0)
    return samples


class Net(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(part) if type(part) is torch.Tensor else part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def squares(model, *inputs):
    def losses():
        output = model(*inputs).float()
        return (output + 0.3).square().reshape(len(output), -1).sum(1)

    return losses


def linear(inputs=4, outputs=4):
    return nn.Linear(inputs, outputs)


TEXT = {"vocab_size": 11, "hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}


def llama(**settings):
    config = transformers.LlamaConfig(**TEXT, **settings, initializer_range=0.2, use_cache=False)
    return transformers.LlamaForCausalLM(config)


def gpt2():
    sizes = {"vocab_size": 11, "n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 64, "use_cache": False}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def lora(**options):
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, **options)
    return peft.get_peft_model(llama(), config)


LANGUAGE_MODELS = {
    "llama": llama,
    "tied llama": lambda: llama(tie_word_embeddings=True, num_key_value_heads=1, attn_implementation="eager"),
    "gpt2": gpt2,
    "bert": lambda: transformers.BertForMaskedLM(transformers.BertConfig(**TEXT)),
    "lora": lambda: lora(lora_dropout=0.1),
}


def token_losses(model, tokens, mask=None):
    logits = model(input_ids=tokens, attention_mask=mask).logits.float()
    return F.cross_entropy(logits[:, :-1].mT, tokens[:, 1:], reduction="none").mean(1)


@pytest.mark.parametrize("shape", [(B, B), (3, 40), (1, 5)])
@pytest.mark.parametrize("kind", LANGUAGE_MODELS)
def test_language_models_equal_a_loop_over_samples(kind, shape, fallbacks):
    model, tokens, mask = LANGUAGE_MODELS[kind]().eval(), torch.randint(11, shape), torch.ones(shape, dtype=torch.long)
    mask[0, -1] = 0
    check(
        model,
        lambda: token_losses(model, tokens, mask),
        alone=lambda i: token_losses(model, tokens[i : i + 1], mask[i : i + 1]).sum(),
    )
    assert not fallbacks


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("kind", ["tied llama", "gpt2", "lora"])
def test_checkpointing_with_dropout(kind, reentrant):
    model, tokens = LANGUAGE_MODELS[kind]().train(), torch.randint(11, (B, 6))
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.enable_input_require_grads()
    check(model, lambda: token_losses(model, tokens))


@pytest.mark.parametrize("kind", ["tied llama", "gpt2"])
@pytest.mark.parametrize("precision", ["autocast", "bf16", "fp16"])
def test_low_precision(kind, precision):
    model, tokens = LANGUAGE_MODELS[kind]().train(), torch.randint(11, (B, 6))
    model.to({"autocast": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[precision])
    model.gradient_checkpointing_enable({"use_reentrant": False})
    losses = torch.autocast("cpu", enabled=precision == "autocast")(lambda: token_losses(model, tokens))
    check(model, losses, tolerance=2e-2, scale=128.0 if precision == "fp16" else 1.0)


def test_vit(fallbacks):
    sizes = {key: value for key, value in TEXT.items() if key != "vocab_size"}
    model = transformers.ViTForImageClassification(transformers.ViTConfig(**sizes, image_size=8, patch_size=4))
    images, labels = torch.randn(5, 3, 8, 8), torch.randint(2, (5,))  # five tokens too
    check(
        model,
        lambda: F.cross_entropy(model(pixel_values=images).logits, labels, reduction="none"),
        alone=lambda i: model(pixel_values=images[i : i + 1], labels=labels[i : i + 1]).loss,
    )
    assert not fallbacks


def test_a_models_own_mean_loss_and_pooling():
    model = transformers.LlamaForSequenceClassification(transformers.LlamaConfig(**TEXT, pad_token_id=0))
    tokens, labels = torch.randint(11, (B, 6)), torch.randint(2, (B,))
    expected = check(model, lambda: F.cross_entropy(model(tokens).logits, labels, reduction="none")).global_norm()
    with per_sample(model) as samples:
        model(tokens, labels=labels).loss.backward()
    torch.testing.assert_close(samples.global_norm(), expected / B)


def test_t5_with_its_shared_position_bias():
    sizes = {"vocab_size": 11, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 2, "num_heads": 2}
    model, tokens = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes)), torch.randint(11, (3, 5))
    check(model, lambda: model(input_ids=tokens, decoder_input_ids=tokens.flip(1)).logits.square().mean((1, 2)))


def test_dora():
    model, tokens = lora(use_dora=True), torch.randint(11, (B, 6))
    check(model, lambda: token_losses(model, tokens))


def test_embeddings_made_outside_the_model(fallbacks):
    model, tokens = llama(), torch.randint(11, (B, 6))
    check(model, lambda: model(inputs_embeds=model.model.embed_tokens(tokens)).logits.square().mean((1, 2)))
    assert not fallbacks


LAYERS = {
    "conv1d": (lambda: nn.Conv1d(4, 6, 3, stride=2, padding=2, groups=2), (4, 9)),
    "conv2d": (lambda: nn.Conv2d(2, 3, (2, 3), padding="same", dilation=(1, 2)), (2, 6, 5)),
    "conv2d by patches": (lambda: nn.Conv2d(8, 24, 3, stride=2, padding=1, dilation=2), (8, 6, 5)),
    "conv2d reflected": (lambda: nn.Conv2d(2, 3, 3, padding=1, padding_mode="reflect"), (2, 4, 4)),
    "conv3d": (lambda: nn.Conv3d(2, 3, 2), (2, 3, 4, 3)),
    "transposed conv": (lambda: nn.ConvTranspose2d(4, 2, 3, 2, 1, output_padding=1, groups=2), (4, 3, 3)),
    "transposed by patches": (lambda: nn.ConvTranspose1d(16, 8, 3, 2, 1, output_padding=1), (16, 2)),
    "layer norm": (lambda: nn.LayerNorm((3, 4)), (2, 3, 4)),
    "rms norm": (lambda: nn.RMSNorm(4), (3, 4)),
    "group norm": (lambda: nn.GroupNorm(2, 4), (4, 3, 3)),
    "instance norm": (lambda: nn.InstanceNorm1d(4, affine=True, track_running_stats=True), (4, 5)),
    "batch norm in eval": (lambda: nn.BatchNorm2d(4).eval(), (4, 3, 3)),
    "pooling": (lambda: nn.Sequential(nn.Conv2d(2, 2, 1), nn.MaxPool2d(2), nn.Flatten(), linear(8)), (2, 4, 4)),
    "in-place relu": (lambda: nn.Sequential(linear(), nn.ReLU(inplace=True), linear()), (3, 4)),
}


@pytest.mark.filterwarnings("ignore:Using padding")
@pytest.mark.parametrize("kind", LAYERS)
def test_layers_with_a_rule(kind, fallbacks):
    build, shape = LAYERS[kind]
    model = build()
    check(model, squares(model, torch.randn(B, *shape)))
    assert not fallbacks


def in_place_position(m, x):
    hidden = m.a(x).transpose(1, 2)
    hidden += m.w
    hidden[:, 0] *= m.w[0]
    return m.b(hidden)


def filled_step_by_step(m, x):
    output, state = torch.zeros(x.shape), m.w[0]
    for step in range(x.shape[1]):
        state = m.a(x[:, step] + state).tanh()
        output[:, step] = state
    return m.b(output)


def checkpoints(reentrant):
    run = functools.partial(checkpoint, use_reentrant=reentrant)
    inner = lambda m, h: m.a(run(lambda h: m.a(h.transpose(0, 1)).tanh() @ m.w, h)).transpose(0, 1)  # noqa: E731
    return lambda m, x: m.a(run(functools.partial(inner, m), run(m.a, m.b(x))))


# Every dimension has the batch's length, so that no shape gives the layout away.
FORWARDS = {
    "used twice": lambda m, x: m.a(m.a(x).tanh()),
    "used outside its module": lambda m, x: m.a(x).tanh() @ m.a.weight + F.linear(x, m.a.weight.T),
    "sequence first": lambda m, x: m.b(m.a(x.transpose(0, 1)).tanh()).transpose(0, 1),
    "flattened": lambda m, x: m.a(x.reshape(-1, 4)).view(x.shape),
    "flattened sequence first": lambda m, x: m.a(x.transpose(0, 1).reshape(-1, 4)).view(x.shape).transpose(0, 1),
    "positions": lambda m, x: m.a(x + m.table(torch.arange(4))),
    "positions, sequence first": lambda m, x: (x.transpose(0, 1) * m.table(torch.arange(4))[:, None]).transpose(0, 1),
    "a layer on shared positions": lambda m, x: x * m.b(m.a(m.w).tanh()),
    "sliced parameter": lambda m, x: m.a(x[:, :2] - m.w[1:3]),
    "einsum": lambda m, x: m.a(torch.einsum("btd,de->tbe", x, m.w)).transpose(0, 1),
    "weight on the left": lambda m, x: m.w @ m.a(x),
    "squared weight": lambda m, x: x * (m.w * m.w) / (2 + m.w.sigmoid()),
    "merged weight": lambda m, x: F.linear(x, m.a.weight + m.b.weight @ m.w),
    "in place": in_place_position,
    "step by step": filled_step_by_step,
    "two views of each sample": lambda m, x: sum(m.a(torch.cat([x, x.flip(1) * 2])).tanh().chunk(2)),
    "repeated": lambda m, x: m.a(x.repeat_interleave(2, 0)).view(B, -1),
    "stacked": lambda m, x: m.a(torch.stack([x, x.sin()])).sum(0),
    "last token": lambda m, x: m.b(m.a(x)[torch.arange(B), torch.tensor([3, 1, 2, 1])]),
    "detached statistics": lambda m, x: m.b(m.a(x) - m.a(x).detach().mean(0)),
    "attention with a learned bias": lambda m, x: F.scaled_dot_product_attention(m.a(x), x, x, m.w, dropout_p=0.3),
    "nested checkpoints": checkpoints(False),
    "nested reentrant checkpoints": checkpoints(True),
}


def odd_net(forward):
    return Net(forward, a=linear(), b=linear(), w=torch.randn(4, 4), table=nn.Embedding(4, 4))


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("kind", FORWARDS)
def test_unusual_forwards(kind):
    model = odd_net(FORWARDS[kind])
    check(model, squares(model, torch.randn(B, 4, 4)))


GENERAL = {
    "prelu": (lambda m, x: m.part(m.a(x)), lambda: nn.PReLU(4)),
    "bilinear": (lambda m, x: m.b(m.part(x, m.a(x))), lambda: nn.Bilinear(4, 4, 4)),
    "lstm": (
        lambda m, x: m.b((out := m.part(m.a(x)))[0] + out[1][0][-1][:, None]),
        lambda: nn.LSTM(4, 4, 4, True, True),
    ),
    "gru": (lambda m, x: m.b(m.part(x.transpose(0, 1))[0]).transpose(0, 1), lambda: nn.GRU(4, 4, 2, dropout=0.5)),
    "cell": (lambda m, x: m.part(x[:, 1], m.part(x[:, 0]))[0], lambda: nn.LSTMCell(4, 4)),
    "attention": (lambda m, x: m.b(m.part(m.a(x))), lambda: nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)),
    "weight norm": (lambda m, x: m.part(x), lambda: nn.utils.parametrizations.weight_norm(linear())),
    "bags": (lambda m, x: m.b(m.part(x.argmax(2))), lambda: nn.EmbeddingBag(4, 4)),
    "sparse": (lambda m, x: m.part(x.argmax(2)), lambda: nn.Embedding(4, 4, padding_idx=1, sparse=True)),
}


@pytest.mark.parametrize("kind", GENERAL)
def test_other_modules(kind):
    forward, build = GENERAL[kind]
    model = Net(forward, a=linear(), b=linear(), part=build())
    check(model, squares(model, torch.randn(B, 4, 4)))


def test_positions_passed_as_an_input_of_the_batchs_length():
    model = odd_net(lambda m, x, positions: m.a(x + m.table(positions)))
    check(model, squares(model, torch.randn(B, 4, 4), torch.arange(4)))


def test_an_input_that_only_looks_like_samples_is_refused():
    model = odd_net(lambda m, x, positions: x.view(B, 4, 4) + m.table(positions))
    with per_sample(model) as samples:
        model(torch.randn(B, 16), torch.arange(4)).square().sum().backward()
    with pytest.raises(UnsupportedError, match="depend on each other"):
        samples.norms("table.weight")


def test_samples_taken_a_few_at_a_time(monkeypatch):
    monkeypatch.setattr(products, "_SCRATCH", 1)
    model, tokens = LANGUAGE_MODELS["tied llama"](), torch.randint(11, (3, 3))
    check(model, lambda: token_losses(model, tokens))


class Doubling(torch.autograd.Function):
    forward = staticmethod(lambda ctx, tensor: tensor.view_as(tensor))
    backward = staticmethod(lambda ctx, grad: 2 * grad)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad * weight, (grad * x).sum(0)


class EarlyBackward(torch.autograd.Function):
    """As a tiled loss is."""

    @staticmethod
    def forward(ctx, x, layer):
        with torch.enable_grad():
            layer(x.detach()).sum().backward()
        return x.clone()

    backward = staticmethod(lambda ctx, grad: (grad, None))


def routed(m, x):
    tokens, chosen = m.b(x).view(-1, 4), torch.tensor([0, 1, 2, 9])  # as many as there are samples
    return x + torch.zeros(tokens.shape).index_add(0, chosen, m.a(tokens[chosen])).view(x.shape)


# What is refused, a part of the reason, and what can still be had.
REFUSED = {
    "routed tokens": (routed, "a.weight", "Linear 'a'.*not samples", "b.*"),
    "reordered": (lambda m, x: m.a(x[[3, 2, 1, 0]])[[3, 2, 1, 0]] + m.b(x), "a.bias", "not samples", "b.*"),
    "mixup": (lambda m, x: m.b((h := m.a(x)) + 0.3 * h[torch.tensor([1, 0, 3, 2])]), "a.bias", "depend on", "b.*"),
    "rolled": (lambda m, x: m.b(x + m.a(x).roll(1, 0)), "a.bias", "depend on each other", "b.*"),
    "one sample's tokens": (lambda m, x: m.b(x) + m.a(x[0]).detach() + m.a(x[1]), "a.weight", "not samples", None),
    "batch norm": (lambda m, x: m.b(m.norm(m.a(x))), "a.weight", "BatchNorm1d 'norm'.*eval", "b.*"),
    "batch norm's own": (lambda m, x: m.b(m.norm(x)), "norm.weight", "BatchNorm1d 'norm'", "b.*"),
    "batch norm in a checkpoint": (
        lambda m, x: m.b(checkpoint(lambda h: F.batch_norm(h, None, None, training=True), m.a(x), use_reentrant=True)),
        "a.weight",
        "depend on each other",
        "b.*",
    ),
    "centred by hand": (lambda m, x: m.b((h := m.a(x)) - h.mean(0)), "a.weight", "depend on each other", "b.*"),
    "a layer on the mean": (lambda m, x: m.b(x + m.a(x.mean(0))), "a.weight", "combine several samples", "b.*"),
    "a layer across samples": (lambda m, x: m.a(x.permute(1, 2, 0)), "a.weight", "combine several samples", None),
    "attention across samples": (lambda m, x: m.b(m.encoder(m.a(x))), "a.weight", "encoder.*depend on", "b.*"),
    "custom function": (lambda m, x: m.b(Product.apply(x, m.w) + m.w), "w", "custom autograd function", "b.*"),
    "backward in forward": (lambda m, x: m.b(EarlyBackward.apply(x, m.a)), "a.bias", "custom autograd", "b.*"),
    "changed gradient": (lambda m, x: m.b(x + Doubling.apply(m.w * 2)), "w", "custom autograd function", "b.*"),
    "samples by way of numpy": (lambda m, x: m.a(torch.tensor(x.numpy())), "a.weight", "first dimension", None),
    "shared into a reentrant checkpoint": (
        lambda m, x: m.b(checkpoint(torch.mul, x, m.w.sin(), use_reentrant=True)),
        "w",
        "use_reentrant=False",
        "b.*",
    ),
}


@pytest.mark.parametrize("kind", REFUSED)
def test_rows_that_are_not_samples_are_refused(kind):
    forward, name, reason, rest = REFUSED[kind]
    model = odd_net(forward)
    model.norm, model.encoder = nn.BatchNorm1d(4), nn.TransformerEncoderLayer(4, 2, 8, dropout=0)
    losses = squares(model, torch.randn(B, 4, 4))
    with per_sample(model) as samples:
        losses().sum().backward()
    with pytest.raises(UnsupportedError, match=f"^{name} .*{reason}.*Leave it out with `select`"):
        samples.norms(name)
    with pytest.raises(UnsupportedError):
        samples.global_norm()
    if rest:
        torch.testing.assert_close(samples.global_norm(rest), check(model, losses, rest).global_norm())


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm"])
def test_a_mixture_of_experts_without_its_experts(implementation):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "num_key_value_heads": 2}
    config = transformers.Qwen3MoeConfig(
        **TEXT, **experts, initializer_range=0.2, experts_implementation=implementation
    )
    model, tokens = transformers.Qwen3MoeForCausalLM(config), torch.randint(11, (B, 2))
    with per_sample(model) as samples:
        token_losses(model, tokens).sum().backward()
    with pytest.raises(UnsupportedError, match=r"Qwen3MoeExperts 'model.layers.0.mlp.experts'"):
        samples.norms()
    rest = [name for name, _ in model.named_parameters() if ".experts." not in name]
    check(model, lambda: token_losses(model, tokens), rest)


def test_a_regulariser_belongs_to_no_sample():
    model, x = odd_net(FORWARDS["used twice"]), torch.randn(B, 4, 4)
    expected = check(model, squares(model, x)).global_norm()
    with per_sample(model) as samples:
        (squares(model, x)().sum() + 0.1 * sum(param.square().sum() for param in model.parameters())).backward()
        model.w.square().sum().backward()
    torch.testing.assert_close(samples.global_norm(), expected)


def test_gradients_of_inputs_are_no_pass_and_a_penalty_is_refused():
    model, x = odd_net(FORWARDS["used twice"]), torch.randn(B, 4, 4, requires_grad=True)
    with per_sample(model) as samples:
        loss = model(x).sum()
        (grad,) = torch.autograd.grad(loss, x, create_graph=True)
        with pytest.raises(WindowError, match="no samples"):
            samples.norms()
        (loss + grad.square().sum()).backward()
    with pytest.raises(UnsupportedError, match="second derivative"):
        samples.norms("a.weight")


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("kind", ["used twice", "nested checkpoints", "nested reentrant checkpoints"])
def test_passes_are_concatenated_in_the_order_of_their_forwards(kind):
    model, data = odd_net(FORWARDS[kind]), torch.randn(9, 4, 4)
    expected = check(model, squares(model, data)).global_norm()
    with per_sample(model) as samples:
        first, second, third = (squares(model, part)().sum() for part in (data[:2], data[2:5], data[5:]))
        with torch.no_grad():
            model(data)
        model(data)
        third.backward()
        (second + first).backward()
    torch.testing.assert_close(samples.global_norm(), expected)


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("kind", ["positions", "einsum", "nested checkpoints", "nested reentrant checkpoints"])
def test_two_blocks_at_once(kind):
    model = odd_net(FORWARDS[kind])
    losses = squares(model, torch.randn(B, 4, 4))
    with per_sample(model) as outer:
        expected = check(model, losses).global_norm()
    torch.testing.assert_close(outer.global_norm()[-B:], expected)


def test_each_backward_through_a_retained_graph_is_a_pass():
    model, x = odd_net(FORWARDS["used twice"]), torch.randn(B, 4, 4)
    with per_sample(model) as samples:
        loss = model(x).sum()
        loss.backward(retain_graph=True)
        (3 * loss).backward()
    first, second = samples.global_norm().chunk(2)
    torch.testing.assert_close(3 * first, second)


@pytest.mark.parametrize("reentrant", [False, True])
def test_forward_and_backward_on_different_sides_of_the_block(reentrant):
    model = odd_net(lambda m, x: checkpoint(m.a, x, use_reentrant=reentrant))
    x = torch.randn(B, 4, requires_grad=True)
    early, expected = model(x).sum(), gradients(model, model(x).sum())
    with per_sample(model) as samples:
        (early + model(x).sum()).backward()
        late = model(x).sum()
    with pytest.raises(UnsupportedError, match="before the block"):
        samples.norms()
    assert torch.equal(gradients(model, late)["a.weight"], expected["a.weight"])


@pytest.mark.parametrize("autocast", [False, True])
def test_no_activation_outlives_its_checkpoint_or_its_backward(autocast):
    inner = []

    def block(m, x):
        hidden = m.a(x).tanh().float()
        inner.append(weakref.ref(hidden.untyped_storage()))
        return m.b(hidden) * 2

    model = odd_net(lambda m, x: block(m, checkpoint(block, m, x, use_reentrant=False)))
    with per_sample(model):
        with torch.autocast("cpu", enabled=autocast):
            loss = model(torch.randn(B, 4, 4)).sum()
        assert inner[0]() is None
        loss.backward()
        assert [ref() for ref in inner] == [None] * 3


def test_the_block_leaves_nothing_behind_after_an_exception():
    model, backward = odd_net(lambda m, x: m.a(x) + None), torch.autograd.backward
    with pytest.raises(TypeError), torch.device("cpu"), per_sample(model):
        model(torch.randn(B, 4))
    assert not torch.overrides._get_current_function_mode_stack() and torch.autograd.backward is backward
    assert not model._forward_pre_hooks and not model.a.weight._post_accumulate_grad_hooks


def test_selections():
    model = odd_net(FORWARDS["sequence first"])
    model.b.bias.requires_grad_(False)
    with per_sample(model, [model.b, "w"]) as samples:
        model(torch.randn(B, 4, 4)).sum().backward()
    norms = samples.norms()
    assert norms["b.bias"] is None and not norms["w"].any()
    torch.testing.assert_close(samples.global_norm(), norms["b.weight"])
    with pytest.raises(ArgumentError, match=r"kept nothing for a\.weight"):
        samples.norms("a.weight")
    with pytest.raises(ArgumentError, match="against="):
        samples.dot()
