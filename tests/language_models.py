"""Tiny random Hugging Face models, and a tokenizer for them."""

import tokenizers
import torch
import transformers
from harness import DEVICE

SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}


def llama(**settings):
    config = transformers.LlamaConfig(**SIZES | settings, initializer_range=0.2, use_cache=False)
    return transformers.LlamaForCausalLM(config)


def mistral():
    config = transformers.MistralConfig(**SIZES, num_key_value_heads=2, initializer_range=0.2, use_cache=False)
    return transformers.MistralForCausalLM(config)


def qwen3_moe():
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
    config = transformers.Qwen3MoeConfig(
        **SIZES, **experts, num_key_value_heads=2, initializer_range=0.2, use_cache=False
    )
    return transformers.Qwen3MoeForCausalLM(config)


def tokens(data):
    return torch.randint(32, (2, 6), generator=data.generator()).to(DEVICE)


def tokenizer():
    """The words are "2" to "31", each with its own number as its id."""
    vocabulary = {"<pad>": 0, "<eos>": 1} | {str(number): number for number in range(2, SIZES["vocab_size"])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")
