"""At stage 3 the ranks run different modules, and different numbers of passes, with no change to the program."""

import pytest
import torch
import torch.distributed as dist
import transformers
from harness import (
    DEVICE,
    Block,
    Setup,
    Traffic,
    assert_close,
    assert_ours_ran,
    batch,
    is_whole,
    rank,
    seeded,
    train,
    world_size,
)
from language_models import SIZES, llama, tokens
from nvme import Nvme
from torch import nn
from torch.utils.checkpoint import checkpoint

pytestmark = [pytest.mark.pairwise, pytest.mark.ranks(2, 3)]
WIDTH = 9


class Winding(nn.Module):
    """Subclasses choose their way by the batch, and so differently on each rank and at each step."""

    def __init__(self, reentrant=None, width=WIDTH):
        super().__init__()
        self.reentrant, self.width = reentrant, width
        self.first, self.head = nn.Linear(width, width), nn.Linear(width, 5)
        self.layers = nn.ModuleList(Block(width, width + 4) for _ in range(3))

    def run(self, module, *inputs):
        return module(*inputs) if self.reentrant is None else checkpoint(module, *inputs, use_reentrant=self.reentrant)

    def begin(self, data):
        return self.first(data.randn(4, self.width, dtype=self.first.bias.dtype))

    def loss(self, x):
        return self.head(x).float().square().mean()


class Experts(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gate, self.experts = nn.Linear(width, 6), nn.ModuleList(Block(width, width + 4) for _ in range(6))

    def forward(self, x, choices):
        shares, output = self.gate(x).softmax(1), torch.zeros_like(x)
        for index in sorted(set(choices)):
            rows = torch.tensor([row for row, choice in enumerate(choices) if choice == index]).to(DEVICE)
            output = output.index_add(0, rows, self.experts[index](x[rows]) * shares[rows, index, None])
        return x + output


class Mixture(Winding):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.mixtures = nn.ModuleList(Experts(self.width) for _ in range(2))

    def forward(self, data):
        x = self.begin(data)
        for layer, mixture, choices in zip(
            self.layers, self.mixtures, torch.randint(6, (2, 4), generator=data.generator()).tolist(), strict=False
        ):
            x = self.run(mixture, layer(x), choices)
        return self.loss(x)


class LayerDrop(Winding):
    def forward(self, data):
        x = self.begin(data)
        for layer, draw in zip(self.layers, torch.rand(3, generator=data.generator()), strict=True):
            x = self.run(layer, x) if draw < 0.6 else x
        return self.loss(x)


class VisionLanguage(Winding):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.tower = nn.Sequential(*(Block(self.width, self.width + 4) for _ in range(2)))
        self.projector = nn.Linear(self.width, self.width)

    def forward(self, data):
        x = self.begin(data)
        if (data.number // 3 + data.rank) % 2:
            x = x + self.projector(self.tower(data.randn(4, self.width, dtype=x.dtype)))
        for layer in self.layers:
            x = self.run(layer, x)
        return self.loss(x)


class FrozenTower(VisionLanguage):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.tower.requires_grad_(False)


class ChunkedHead(Winding):
    def forward(self, data):
        x = self.run(self.layers[0], self.begin(data))
        return sum(self.run(self.loss, chunk) for chunk in x.chunk(1 + (data.number + data.rank) % 4))


class Shuffled(Winding):
    def forward(self, data):
        x = self.begin(data)
        for index in torch.randint(3, (1 + data.rank * 2,), generator=data.generator()):
            x = self.run(self.layers[index], x)
        return self.loss(x)


MODELS = [Mixture, LayerDrop, VisionLanguage, FrozenTower, ChunkedHead, Shuffled]


def train_beside(twin, engine, passes=7, between=lambda loss: None):
    for number in range(passes + passes % twin.setup.gas):
        between(loss := engine(batch(number)))
        engine.backward(loss)
        engine.step()
        twin.backward(number)
        if (number + 1) % twin.setup.gas == 0:
            twin.step()
    twin.assert_weights(engine)
    assert_ours_ran(engine)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("reentrant", [None, True, False])
@pytest.mark.parametrize("setup", [Setup(3), Setup(3, gas=2, offload=True)], ids=str)
def test_any_modules_in_any_order(model, reentrant, setup):
    train_beside(setup.twin(lambda: model(reentrant)), setup.engine(lambda: model(reentrant)))


@pytest.mark.parametrize("model", [Mixture, FrozenTower])
def test_the_programs_all_reduce_between_forward_and_backward(model):
    train_beside(Setup(3).twin(model), Setup(3).engine(model), 10, lambda loss: dist.all_reduce(loss.detach().clone()))


@pytest.mark.parametrize("model", [Mixture, VisionLanguage])
def test_a_secondary_partition(model):
    engine = Setup(3).engine(model, zero_init=True, zero={"zero_hpz_partition_size": world_size()})
    train_beside(Setup(3).twin(model), engine)


@pytest.mark.slow
def test_weights_on_disk(shared_path, swapping):
    setup = Nvme()
    engine = setup.engine(shared_path, lambda: Mixture(None, 53))
    train_beside(setup.twin(lambda: Mixture(None, 53)), engine)
    setup.assert_swapped(engine)


@pytest.mark.parametrize("zero", ["a new tensor", "times zero"])
def test_one_rank_replaces_its_loss_with_zero(zero):
    def loss_of(model, data):
        loss = model(data)
        if data.rank != 1 or data.number not in (0, 5):
            return loss
        return loss * 0 if zero == "times zero" else torch.zeros((), requires_grad=True, device=DEVICE)

    engine, twin = Setup(3).engine(FrozenTower), Setup(3).twin(FrozenTower)
    for number in range(7):
        engine.backward(loss_of(engine, batch(number)))
        engine.step()
        twin.backward(number, loss_of=loss_of)
        twin.step()
    twin.assert_weights(engine)


def test_gathered_memory_stays_within_the_limit_and_a_bucket():
    limit, seen = 700, []
    engine = Setup(3).engine(Mixture, zero={"stage3_max_live_parameters": limit, "stage3_max_reuse_distance": 10**6})
    params = [param for param in engine.parameters() if not param.ds_persist]
    for module in engine.modules():
        if isinstance(module, nn.Linear):
            module.register_forward_hook(lambda *unused: seen.append(sum(p.ds_numel for p in params if is_whole(p))))
    train(engine, 6)
    assert 0 < max(seen) <= limit + Setup(3).bucket < sum(param.ds_numel for param in params) / 3


@pytest.mark.parametrize("settled", [0, 4])
def test_more_micro_batches_on_one_rank_under_no_sync(settled):
    def loss_of(model, data):  # not times zero, which would give the layers of the idle rank a gradient
        return model(data) if data.rank == update % 2 else torch.zeros((), requires_grad=True, device=DEVICE)

    engine, twin = train(Setup(3).engine(LayerDrop), settled), Setup(3).twin(LayerDrop).train(settled)
    for update in range(4):
        for extra in range(2):
            number = 50 + 2 * update + extra
            if rank() == update % 2:
                with engine.no_sync():
                    engine.backward(engine(batch(number)))
            twin.backward(number, loss_of=loss_of)
        train(engine, 1, start=10 + update)
        twin.train(1, start=10 + update)
    twin.assert_weights(engine)


ALL_FITS = {"stage3_max_reuse_distance": 10**9}


@pytest.mark.parametrize("then", ["train", "barrier"])
@pytest.mark.parametrize("zero", [{}, ALL_FITS], ids=["gathered for each token", "gathered once"])
def test_generation_that_ends_earlier_on_one_rank(then, zero):
    engine, plain = Setup(3).engine(llama, zero=zero), seeded(llama).to(DEVICE)
    for turn in range(2):
        count = 3 + 6 * ((rank() + turn) % world_size())
        options = {"min_new_tokens": count, "max_new_tokens": count, "synced_gpus": False, "pad_token_id": 0}
        text = engine.module.generate(tokens(batch(0)), **options)
        dist.barrier() if then == "barrier" else engine.backward(engine(tokens(batch(0))).logits.sum())
        assert text.tolist() == plain.generate(tokens(batch(0)), **options).tolist()


@pytest.mark.parametrize("who", ["all", "one"])
def test_generation_gathers_a_small_model_once_and_releases_it(who):
    def loss_of(model, data):
        return model(input_ids=tokens(data), labels=tokens(data)).loss

    engine, twin, calls = Setup(3).engine(llama, zero=ALL_FITS), Setup(3).twin(llama), []
    for number, count in enumerate((2, 2, 9)):
        options = {"min_new_tokens": count, "max_new_tokens": count, "synced_gpus": False, "pad_token_id": 0}
        options |= {"output_logits": True, "return_dict_in_generate": True}
        if who == "all" or rank() == 0:
            with Traffic() as traffic:
                logits = engine.module.generate(tokens(batch(0)), **options).logits
            calls.append(traffic.calls)
            expected = twin.model.generate(tokens(batch(0)), **options).logits
            assert_close(dict(enumerate(logits)), dict(enumerate(expected)))
            assert not any(is_whole(param) for param in engine.parameters() if not param.ds_persist)
        dist.barrier()
        engine.backward(loss_of(engine, batch(number)))
        twin.backward(number, loss_of=loss_of)
        engine.step()
        twin.step()
    assert calls[1:2] == calls[2:] and (who == "one" or calls[1] > 0)
    twin.assert_weights(engine)


def llava():
    vision = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**vision, image_size=4, patch_size=2),
        text_config=transformers.LlamaConfig(**SIZES, initializer_range=0.2, use_cache=False),
        image_token_index=31,
        image_seq_length=4,
        vision_feature_layer=-1,
    )
    return transformers.LlavaForConditionalGeneration(config)


def with_an_image_or_none(data):
    ids = tokens(data).clamp(max=30)
    if (data.number + data.rank) % 3:
        return {"input_ids": ids, "labels": ids}
    image_ids = torch.cat([torch.full_like(ids[:, :4], 31), ids[:, 4:]], 1)
    return {"input_ids": image_ids, "labels": ids, "pixel_values": data.randn(2, 3, 4, 4)}


def switch():
    sizes = {"vocab_size": 32, "d_model": 16, "d_ff": 24, "d_kv": 8, "num_heads": 2, "num_experts": 16}
    layers = {"num_layers": 2, "num_decoder_layers": 2, "num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1}
    quiet = {"dropout_rate": 0.0, "router_jitter_noise": 0.0, "decoder_start_token_id": 0, "use_cache": False}
    config = transformers.SwitchTransformersConfig(**sizes, **layers, **quiet)
    return transformers.SwitchTransformersForConditionalGeneration(config)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("make_model", "inputs_of"),
    [(llava, with_an_image_or_none), (switch, lambda data: {"input_ids": tokens(data), "labels": tokens(data)})],
    ids=["text-only batches", "experts that are modules"],
)
def test_real_models_under_trainer(make_model, inputs_of, shared_path):
    from test_hugging_face import engine_of, make_trainer, patched_frameworks, plain_sgd

    setup, steps = Setup(3), 5
    with patched_frameworks():
        trainer = make_trainer(setup, make_model, shared_path, steps, average_tokens_across_devices=False)
        trainer.get_train_dataloader = lambda: [inputs_of(batch(number)) for number in range(steps)]
        trainer.model_accepts_loss_kwargs = False
        trainer.train()
        engine = engine_of(trainer.model)
    twin = setup.twin(make_model, plain_sgd)
    for number in range(steps):
        twin.backward(number, loss_of=lambda model, data: model(**inputs_of(data)).loss)
        twin.step()
    twin.assert_weights(engine)
