"""Each feature that stays on DeepSpeed's own path, and can run on a CPU, trains as it does there.

SuperOffload insists on CUDA, Reflow on streams and events, and the op that quantizes weights has no CPU version.
ZenFlow fails in DeepSpeed's own engine at stage 3 here.
"""

import pytest
import torch
from harness import Setup, assert_identical, initialize, rank, seeded, train, weights
from language_models import qwen3_moe, tokens

from deepspeed_ext import DeepSpeedExtError

pytestmark = [pytest.mark.slow, pytest.mark.ranks(2)]
ADAM = {"type": "AdamW", "params": {"lr": 0.01}}
TORCH_ADAM = {"type": "AdamW", "params": {"lr": 0.01, "torch_adam": True}}
MUON = {"type": "Muon", "params": {"lr": 0.01, "torch_adam": True}}
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
ZENFLOW = {"select_strategy": "step", "select_interval": 2, "update_interval": 2, "topk_ratio": 0.3}


class Plain(torch.nn.Module):
    """ZenFlow fails on a scalar parameter."""

    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.Tanh(), torch.nn.Linear(32, 16))

    def forward(self, data):
        return self.layers(data.randn(4, 16, dtype=self.layers[0].bias.dtype)).float().square().mean()


class Experts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        model = qwen3_moe()
        self.config, self.model, self.head = model.config, model.model, model.lm_head

    def forward(self, data):
        return self.head(self.model(tokens(data)).last_hidden_state).logsumexp(-1).mean()


def case(feature, setup, make_model=Plain, optimizer=TORCH_ADAM, **blocks):
    config = setup.config(deepspeed_ext={}, optimizer=optimizer, **blocks)
    return pytest.param(feature, make_model, config, id=f"{feature}-z{setup.stage}")


@pytest.mark.parametrize(
    ("feature", "make_model", "config"),
    [
        case("ZenFlow", Setup(2, "bf16"), optimizer=ADAM, zero=OFFLOAD | {"zenflow": ZENFLOW}),
        case("AutoEP", Setup(2), Experts, expert_parallel={"enabled": True, "autoep_size": 2, "use_grouped_mm": False}),
        case("Muon under ZeRO", Setup(3), optimizer=MUON, zero={"reduce_scatter": False}),
        case(
            "offloaded 16-bit master gradients with fp32 accumulation",
            Setup(2, fp32_accumulation=True),
            optimizer=ADAM,
            zero=OFFLOAD,
            bf16={"enabled": True, "bf16_master_weights_and_grads": True},
        ),
        # These two are switched on, but DeepSpeed compiles only on CUDA, and quantizes only between several hosts.
        case("DeepCompile", Setup(3), compile={"deepcompile": True}),
        case("quantized gradients", Setup(3, "bf16"), zero={"zero_quantized_gradients": True}),
    ],
)
def test_it_trains_as_in_deepspeed_and_our_calls_name_it(feature, make_model, config, caplog):
    with torch.compiler.set_stance("force_eager"):
        stock = initialize(stock=True, model=seeded(make_model), config=config)
        start = weights(stock)
        expected = weights(train(stock, 4))
        ours = train(initialize(model=seeded(make_model), config=config), 4)
    assert_identical(weights(ours), expected)
    assert any(not torch.equal(start[name], weight) for name, weight in expected.items())
    assert caplog.text.count(f"{feature} is on") == (rank() == 0)
    with pytest.raises(DeepSpeedExtError, match=f"not available with {feature}"):
        ours.grads.norms()
