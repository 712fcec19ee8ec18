"""Per-sample results by packed document, against one backward pass for each document alone."""

import peft
import pytest
import torch
import transformers
from test_per_sample_layers import TEXT, gradients, llama, per_sample
from torch import nn

from deepspeed_ext.errors import UnsupportedError

PACKINGS = {"one row": [[3, 9, 2, 4, 1, 13]], "two rows": [[5, 3], [2, 2, 4]], "square": [[1, 1], [2]]}


def qwen3(**settings):
    config = transformers.Qwen3Config(**TEXT, **settings, num_key_value_heads=1, head_dim=8, use_cache=False)
    return transformers.Qwen3ForCausalLM(config)


def gpt2():
    sizes = {"vocab_size": 11, "n_embd": 16, "n_layer": 2, "n_head": 2, "use_cache": False}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).eval()


def checkpointed(reentrant):
    model = llama()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model.train()


MODELS = {
    "llama": lambda: llama(tie_word_embeddings=True),
    "eager attention": lambda: llama(attn_implementation="eager", num_key_value_heads=1),
    "norms by head": qwen3,
    "learned positions": gpt2,
    "lora": lambda: peft.get_peft_model(llama(), peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)),
    "checkpointed": lambda: checkpointed(False),
    "reentrant": lambda: checkpointed(True),
}


def pack(lengths):
    positions = torch.stack([torch.cat([torch.arange(length) for length in row]) for row in lengths])
    ids = torch.randint(11, positions.shape)
    return {"input_ids": ids, "position_ids": positions}, ids.flatten().split([n for row in lengths for n in row])


def loss_of(model, inputs):
    return (model(**inputs).logits + 0.3).square().sum()


@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize("kind", MODELS)
def test_against_a_loop_over_the_documents(kind, packing):
    torch.manual_seed(0)
    model, (inputs, documents) = MODELS[kind](), pack(PACKINGS[packing])
    each = [gradients(model, loss_of(model, {"input_ids": ids[None]})) for ids in documents]
    against = {name: torch.randn(grad.shape) for name, grad in each[0].items()}
    with per_sample(model, against=against, documents=True) as samples:
        loss_of(model, inputs).backward()
    expected = {name: torch.stack([grads[name].norm() for grads in each]) for name in against}
    torch.testing.assert_close(samples.norms(), expected, rtol=1e-3, atol=1e-3)
    dots = torch.stack([sum((grads[name] * against[name]).sum() for name in against) for grads in each])
    torch.testing.assert_close(samples.dot(), dots, rtol=1e-3, atol=1e-2)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_attention_across_the_documents_is_refused(attention):
    model, (inputs, _) = llama(attn_implementation=attention), pack(PACKINGS["one row"])
    with per_sample(model, documents=True) as samples:
        loss_of(model, inputs | {"attention_mask": torch.ones_like(inputs["input_ids"])}).backward()
    with pytest.raises(UnsupportedError, match="mask must keep them apart"):
        samples.global_norm()
    assert len(samples.global_norm("lm_head.weight")) == 6


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(11, 4), nn.Linear(4, 4)

    def forward(self, input_ids, position_ids):
        return self.head(self.embed(input_ids).cumsum(1))


def test_other_ways_across_the_documents_are_refused():
    model = Recurrent()
    with per_sample(model, documents=True) as samples:
        model(**pack(PACKINGS["one row"])[0]).sum().backward()
    with pytest.raises(UnsupportedError, match=r"embed\.weight"):
        samples.global_norm()


def test_rows_that_are_not_packed_are_one_document_each():
    model, inputs = llama(), pack([[5], [5]])[0]
    norms = []
    for documents in (False, True):
        with per_sample(model, documents=documents) as samples:
            loss_of(model, inputs).backward()
        norms.append(samples.global_norm())
    assert torch.equal(*norms)
