"""A tiny Llama and random tokens, so that the examples run in seconds with no download."""

import accelerate
import tokenizers
import torch
import transformers
from deepspeed.accelerator import get_accelerator

VOCABULARY = 64
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}


def use_cpu_if_no_gpu() -> bool:
    """Without this, accelerate on a CPU runs DDP and never calls DeepSpeed."""
    on_cpu = get_accelerator().device_name() == "cpu"
    if on_cpu:
        accelerate.PartialState(cpu=True)
    return on_cpu


def tiny_llama() -> transformers.PreTrainedModel:
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, intermediate_size=48, use_cache=False))


def number_tokenizer() -> transformers.PreTrainedTokenizerFast:
    """Its words are the numbers from 3 on."""
    vocabulary = {"<pad>": 0, "<s>": 1, "</s>": 2} | {str(number): number for number in range(3, VOCABULARY)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    )


def dataset(size: int = 64) -> list[dict[str, torch.Tensor]]:
    tokens = torch.randint(VOCABULARY, (size, 16), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row} for row in tokens]
