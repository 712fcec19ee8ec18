"""Models are built, loaded and saved at stage 3 as in one process."""

import collections
import contextlib

import deepspeed
import numpy
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import transformers
from harness import DTYPES, Net, Setup, assert_identical, assert_ours_ran, from_all_ranks, seeded, train
from language_models import SIZES, llama
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import deepspeed_ext

pytestmark = pytest.mark.ranks(2)


@pytest.fixture(autouse=True)
def patched():
    deepspeed_ext.patch()
    yield
    deepspeed_ext.unpatch()


def zero_init(precision="fp32"):
    return deepspeed.zero.Init(config_dict_or_path=Setup(3, precision).config(), dtype=DTYPES[precision])


@contextlib.contextmanager
def loading_at_stage_3():
    kept = transformers.integrations.HfDeepSpeedConfig(Setup(3).config())
    try:
        yield
    finally:
        del kept
        transformers.integrations.deepspeed.unset_hf_deepspeed_config()


def values(tensors):
    return {name: tensor.detach().cpu().clone() for name, tensor in tensors.items()}


class Tables(nn.Module):
    def __init__(self):
        super().__init__()
        positions = torch.arange(0.0, 2048)
        self.register_buffer("sines", positions.sin())
        self.register_buffer("counted", torch.ones(2048).cumsum(0).cos())
        self.register_buffer("in_fp32", 1 / positions[1:].float())
        self.register_buffer("filled", torch.zeros(2048, 2))
        self.filled[:, 1] = (positions * torch.tensor(0.37)).sin()
        self.listed = torch.Tensor([1, 2]) + torch.Tensor(numpy.linspace(0, 1, 2)) + torch.Tensor(2).zero_()
        self.learned = nn.Parameter(positions.cos())
        self.norm, self.layer = nn.BatchNorm1d(2), nn.Linear(2, 2)
        self.layer.weight.data = torch.eye(2) / 3
        self.layer.bias = nn.Parameter(torch.ones(2) / 7)


@pytest.mark.parametrize("precision", DTYPES)
def test_a_constructor_computes_as_in_one_process_and_rounds_last(precision):
    with zero_init(precision):
        model = Tables()
    assert torch.zeros(1).dtype == torch.float32 and hasattr(model.learned, "ds_id")
    plain = Tables()
    expected = values(Tables().to(DTYPES[precision]).state_dict()) | {"in_fp32": plain.in_fp32}
    torch.testing.assert_close(values(model.state_dict()), expected)
    assert_identical(model.listed.cpu(), plain.listed.to(DTYPES[precision]))


def test_a_constructor_tries_its_layers_on_a_new_tensor():
    with zero_init("bf16"):
        features = nn.Conv1d(2, 3, 2)(torch.zeros(1, 2, 5))
    assert features.shape == (1, 3, 4)


@pytest.mark.parametrize("is_tied", [False, True])
def test_from_pretrained_with_mismatched_sizes(is_tied, shared_path):
    plain = seeded(lambda: llama(tie_word_embeddings=is_tied))
    plain.save_pretrained(shared_path)
    dist.barrier()
    load, larger = transformers.LlamaForCausalLM.from_pretrained, {"vocab_size": 400}
    with loading_at_stage_3():
        with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
            load(shared_path, **larger)
        model, report = load(shared_path, **larger, ignore_mismatched_sizes=True, output_loading_info=True)
    assert report == load(shared_path, **larger, ignore_mismatched_sizes=True, output_loading_info=True)[1]
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == is_tied
    loaded, saved = values(model.state_dict()), plain.state_dict()
    assert_identical(*from_all_ranks(loaded))
    for name in ("lm_head.weight", "model.embed_tokens.weight"):
        drawn, _ = loaded.pop(name), saved.pop(name)
        assert drawn.shape == (400, SIZES["hidden_size"]) and drawn.std().item() == pytest.approx(0.2, rel=0.1)
    assert_identical(loaded, dict(saved))


class Doubling(nn.Linear):
    def _load_from_state_dict(self, state_dict, prefix, *args):
        super()._load_from_state_dict({key: 2 * value for key, value in state_dict.items()}, prefix, *args)


class WithOddHeads(transformers.LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.odd, self.single, self.doubling = nn.Linear(3, 5), nn.Linear(1, 1), Doubling(3, 3)
        self.post_init()


class Sent(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = collections.Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "c10d":  # the hosts' own exchanges are gathers too, but of integers
            self.calls["broadcast"] += "broadcast" in str(operator)
            self.calls["allgather"] += "allgather" in str(operator) and tree_leaves(args)[0].is_floating_point()
        return operator(*args, **(kwargs or {}))


def test_from_pretrained_sends_plain_weights_together_and_gathers_only_the_others(shared_path):
    plain = seeded(lambda: WithOddHeads(llama().config)).bfloat16()
    plain.save_pretrained(shared_path)
    dist.barrier()
    with loading_at_stage_3(), Sent() as sent:
        model, report = WithOddHeads.from_pretrained(shared_path, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values())
    expected = {name: value.float() * (1 + ("doubling" in name)) for name, value in plain.state_dict().items()}
    assert_identical(values(model.state_dict()), expected)
    assert sent.calls["allgather"] <= 2 and 0 < sent.calls["broadcast"] < len(expected) / 2


@pytest.mark.parametrize("zero_init", [False, True])
def test_initialize_gives_all_ranks_the_first_ones_weights_and_gathers_none(zero_init):
    def make_model(seed=None):
        torch.manual_seed(dist.get_rank() if seed is None else seed)
        return nn.Sequential(*(nn.Linear(3, 3) for _ in range(20)), nn.Linear(1100, 1000), nn.Linear(3, 1))

    config = Setup(3 if zero_init else 2).config()
    config["zero_optimization"]["stage3_param_persistence_threshold"] = 0
    with deepspeed.zero.Init(config_dict_or_path=config, dtype=torch.float32, enabled=zero_init):
        model = make_model()
    with Sent() as sent:
        engine = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters()), config=config)[0]
    assert sum(sent.calls.values()) < 10
    assert_identical(values(model.state_dict()), values(make_model(0).state_dict()))
    engine.destroy()


def test_a_reference_model_that_was_made_in_inference_mode_gets_the_first_ranks_weights():
    with torch.inference_mode():
        model = nn.Linear(2, 2).requires_grad_(False)
        model.weight.fill_(1 + dist.get_rank())
    engine = deepspeed.initialize(model=model, config={"train_micro_batch_size_per_gpu": 1})[0]
    assert model.weight.tolist() == [[1, 1], [1, 1]]
    engine.destroy()


def test_a_renaming_that_does_not_apply_changes_neither_the_load_nor_the_save(shared_path):
    plain = seeded(llama)
    nn.init.constant_(plain.model.norm.weight, 2)
    plain.save_pretrained(shared_path / "start")
    dist.barrier()
    misleading, unused = {r"^model\.norm\.": "model.other."}, {"old_head": "lm_head"}
    with loading_at_stage_3():
        misled = transformers.LlamaForCausalLM.from_pretrained(shared_path / "start", key_mapping=misleading)
        model = transformers.LlamaForCausalLM.from_pretrained(shared_path / "start", key_mapping=unused)
    assert_identical(values(misled.state_dict()), dict(plain.state_dict()))
    model.save_pretrained(shared_path / "end", state_dict=values(model.state_dict()))
    dist.barrier()
    assert_identical(safetensors.torch.load_file(shared_path / "end/model.safetensors"), dict(plain.state_dict()))


class Unusual(nn.Module):
    """A parametrized weight, one with no elements, and a product with a vector."""

    def __init__(self):
        super().__init__()
        self.conv = nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 6, 3))
        self.registers = nn.Parameter(torch.empty(3, 0, 4))

    def forward(self, data):
        x = torch.cat([self.conv(data.randn(3, 2, 6)), self.registers], dim=1)
        return nn.functional.linear(x, data.randn(4)).square().mean()


def test_unusual_weights_are_built_trained_and_saved():
    engine = train(Setup(3).engine(Unusual, zero_init=True), 2)
    twin = Setup(3).twin(Unusual).train(2)
    twin.assert_weights(engine)
    with deepspeed.zero.GatheredParameters(list(engine.parameters()), modifier_rank=0):  # as Trainer's save does
        pass
    saved, expected = engine.module.state_dict(), twin.model.state_dict()
    assert saved["registers"].shape == (3, 0, 4)
    name = "conv.parametrizations.weight.original1"
    permuted = [each[name].view(3, 2, 6).transpose(0, 1).reshape(6, 6).clone() for each in (saved, expected)]
    torch.testing.assert_close(*permuted)  # as `save_pretrained` does to some rotary models' weights


def test_a_model_with_a_part_named_quantizer():
    def make_model():
        model = Net()
        model.quantizer = nn.Identity()
        return model

    engine = train(Setup(3).engine(make_model), 1)
    assert_ours_ran(engine)
