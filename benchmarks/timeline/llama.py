"""Llama-8B with every width, and the number of tokens, divided by `SHRINK`.

Weights and activations then have `SHRINK**2` times fewer elements, and matrix products `SHRINK**3` times fewer
operations. The modules, the parameter tensors and the kernels are as many as in the real model.
"""

from typing import Any

import torch
import transformers
from transformers.models.llama.modeling_llama import LlamaRMSNorm

SHRINK = 64
TOKENS, HIDDEN, VOCABULARY = 4096 // SHRINK, 4096 // SHRINK, 128256 // SHRINK


def build(ranks: int) -> torch.nn.Module:
    transformers.AttentionInterface.register("one_kernel", _attention)
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=HIDDEN,
        intermediate_size=14336 // SHRINK,
        num_hidden_layers=32,
        num_attention_heads=4,
        num_key_value_heads=1,
        use_cache=False,
        attn_implementation="one_kernel",
    )
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config)
    for module in model.modules():
        if isinstance(module, LlamaRMSNorm) and ranks > HIDDEN:
            module.__class__, module.weight = _LongNorm, torch.nn.Parameter(torch.ones(ranks))
    return model.to(torch.bfloat16).train()


def zero_config(stage: int, offload: bool) -> dict[str, Any]:
    """With the sizes that Hugging Face puts for "auto", and DeepSpeed's other defaults in proportion."""
    config: dict[str, Any] = {
        "stage": stage,
        "overlap_comm": True,
        "contiguous_gradients": True,
        "reduce_bucket_size": HIDDEN**2,
        "stage3_prefetch_bucket_size": int(0.9 * HIDDEN**2),
        "stage3_param_persistence_threshold": 10 * HIDDEN,
        "allgather_bucket_size": 2 * (10**8 // SHRINK**2),
        **dict.fromkeys(
            ["stage3_max_live_parameters", "stage3_max_reuse_distance", "sub_group_size"], 10**9 // SHRINK**2
        ),
    }
    if offload:
        for key in ["offload_optimizer", "offload_param"] if stage == 3 else ["offload_optimizer"]:
            config[key] = {"device": "cpu", "pin_memory": True}
    return config


class _LongNorm(LlamaRMSNorm):
    """Has an element for each rank. The real weight divides evenly, so the engines must not have to pad this one."""

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        exact = hidden.float()
        normed = exact * torch.rsqrt(exact.pow(2).mean(-1, keepdim=True) + self.variance_epsilon)
        return self.weight[:HIDDEN] * normed.to(hidden.dtype)


def _attention(
    module: torch.nn.Module, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: object, **__: object
) -> tuple[torch.Tensor, None]:
    """One kernel that keeps no scores, as on a GPU."""
    output, _ = torch._scaled_dot_product_flash_attention_for_cpu(query, key, value, is_causal=True)
    return output.transpose(1, 2).contiguous(), None
