"""DeepSpeed's `safe_*` functions, where its own go wrong."""

import pytest
import torch
from deepspeed.utils import (
    safe_get_full_fp32_param,
    safe_get_full_grad,
    safe_get_full_optimizer_state,
    safe_set_full_fp32_param,
    safe_set_full_optimizer_state,
)
from harness import Setup, assert_close, assert_identical, batch, train

from deepspeed_ext import DeepSpeedExtError


@pytest.mark.parametrize("setup", [Setup(2), Setup(1, offload=True), Setup(3)], ids=str)
def test_round_robin_partitions_and_padded_chunks(setup, shared_path):
    engine, twin = train(setup.engine(zero={"round_robin_gradients": True}), 1), setup.twin().train(1)
    params = {name: param for name, param in engine.module.named_parameters() if param.requires_grad}
    params = {name: param for name, param in params.items() if "unused" not in name}

    def assert_reads(read, expected):
        actual = {name: read(param) for name, param in params.items()}
        assert_close(actual, {name: expected(twin.params[name]).detach() for name in params})

    for _ in range(2):
        assert_reads(safe_get_full_fp32_param, lambda param: param)
        assert_reads(
            lambda param: safe_get_full_optimizer_state(param, "momentum_buffer"),
            lambda param: twin.optimizer.state[param]["momentum_buffer"],
        )
        engine.save_checkpoint(shared_path)
        engine.load_checkpoint(shared_path)
    engine.backward(engine(batch(1)))
    assert_identical({n: safe_get_full_grad(p) for n, p in params.items()}, {n: engine.grads.full(n) for n in params})
    for name, param in params.items():
        safe_set_full_fp32_param(param, twin.params[name] * 2)
        safe_set_full_optimizer_state(param, twin.params[name] * 3, "momentum_buffer")
    assert_reads(safe_get_full_fp32_param, lambda param: param * 2)
    assert_reads(lambda param: safe_get_full_optimizer_state(param, "momentum_buffer"), lambda param: param * 3)
    if setup.stage == 3:
        with pytest.raises(DeepSpeedExtError, match="has 77 elements, and the value has 78"):
            safe_set_full_fp32_param(params["embed.weight"], torch.zeros(78))
