"""What a model's `state_dict` holds: the same buffers on all ranks, and weights that safetensors takes."""

import deepspeed
import pytest
import safetensors.torch
import torch
from deepspeed.moe.layer import MoE
from harness import (
    DEVICE,
    DTYPES,
    Net,
    Setup,
    assert_identical,
    from_all_ranks,
    initialize,
    other_start,
    rank,
    train,
    weights,
)
from torch import nn

pytestmark = pytest.mark.ranks(2)


def random_buffers(seed):
    draw = torch.Generator().manual_seed(seed)
    return {
        "features": torch.randn(5, 3, generator=draw).t(),
        "mask": torch.rand(40, generator=draw) < 0.5,
        "count": torch.tensor(seed),
        "row": torch.randn(3, generator=draw).expand(2, 3),
    }


@pytest.mark.parametrize(("stage", "zero_init"), [(0, False), (2, False), (3, True)])
def test_all_ranks_start_with_the_first_ranks_buffers(stage, zero_init):
    def make_model():
        model = Net()
        for name, buffer in random_buffers(rank()).items():
            model.blocks[1].register_buffer(name, buffer)
        model.register_buffer("unsaved", torch.tensor(rank()), persistent=False)
        model.register_buffer("uneven", torch.full([1 + rank()], rank()))
        return model

    config = Setup(stage).config()
    with deepspeed.zero.Init(config_dict_or_path=config, enabled=zero_init, dtype=torch.float32):
        model = make_model()
    initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), lr=0.1), config=config)
    assert_identical({name: buffer.cpu() for name, buffer in model.blocks[1].named_buffers()}, random_buffers(0))
    assert model.unsaved.item() == rank() and model.uneven.tolist() == [rank()] * (1 + rank())


def test_an_experts_buffer_stays_with_its_expert():
    expert = nn.Linear(4, 4)
    expert.register_buffer("scale", torch.tensor(float(rank())))
    model = MoE(4, expert, num_experts=2, ep_size=2)
    model.register_buffer("shift", torch.tensor(rank() + 5.0))
    initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), lr=0.1), config=Setup(0).config())
    assert from_all_ranks([buffer.item() for buffer in model.buffers()]) == [[5, 0], [5, 1]]


@pytest.mark.parametrize("setup", [Setup(0, "fp16"), Setup(1, "bf16", fp32_accumulation=True), Setup(2)], ids=str)
def test_safetensors_saves_and_loads_weights_that_lie_in_a_flat_buffer(setup, tmp_path):
    engine, copy = train(setup.engine(), 1), other_start().to(DEVICE)
    trained = weights(engine)
    for _ in ("with the engine", "after it"):
        safetensors.torch.save_model(engine.module, tmp_path / "model.safetensors")
        safetensors.torch.load_model(copy, tmp_path / "model.safetensors")
        assert_identical({name: param.detach() for name, param in copy.named_parameters()}, trained)
        engine.destroy()
    safetensors.torch.save_model(other := other_start().to(DEVICE, DTYPES[setup.precision]), tmp_path / "other")
    safetensors.torch.load_model(engine.module, tmp_path / "other")
    assert_identical(engine.module.state_dict(), other.state_dict())
