"""Under accelerate and ZeRO-3, between steps: the gradient of an evaluation loss for the tokens and one weight.

    deepspeed --num_gpus 2 examples/token_gradients.py [--model HuggingFaceTB/SmolLM2-135M-Instruct] [--precision no]

It is an ordinary accelerate program, but for `patch()`. It ends by comparing both gradients with plain PyTorch.
"""

import argparse

import torch
import transformers
from accelerate import Accelerator, DeepSpeedPlugin
from common import dataset, tiny_llama, use_cpu_if_no_gpu

import deepspeed_ext

V_PROJ = "model.layers.1.self_attn.v_proj.weight"


def token_gradient(model, tokens, backward):
    """Written as for any model, though each rank holds only a part of the embedding."""
    embeddings = model.get_input_embeddings()
    one_hot = torch.nn.functional.one_hot(tokens, len(embeddings.weight)).to(embeddings.weight.dtype)
    inputs_embeds = one_hot.requires_grad_() @ embeddings.weight
    backward(model(inputs_embeds=inputs_embeds, labels=tokens, use_cache=False).loss)
    return one_hot.grad


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a pretrained model's name or folder; a tiny new one by default")
    parser.add_argument("--precision", choices=["bf16", "no"], default="bf16")
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)
    options = parser.parse_args()
    dtype = torch.bfloat16 if options.precision == "bf16" else torch.float32

    def load():
        if options.model:
            return transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
        return tiny_llama()

    model, plain = load(), load()
    tokens = dataset()[0]["input_ids"][None]
    if options.model:
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
        tokens = tokenizer(
            "The capital of France is Paris, and the capital of Italy is Rome.", return_tensors="pt"
        ).input_ids

    deepspeed_ext.patch()
    use_cpu_if_no_gpu()
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": options.precision == "bf16"},
        "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 100},
    }
    accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=config))
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=1e-5))
    tokens, inner = tokens.to(accelerator.device), accelerator.unwrap_model(model)

    model.train()
    accelerator.backward(model(input_ids=tokens, labels=tokens, use_cache=False).loss)
    optimizer.step()
    optimizer.zero_grad()

    model.eval()
    for_tokens = token_gradient(model, tokens, accelerator.backward)
    for_weight = inner.get_parameter(V_PROJ).grad.clone()
    optimizer.zero_grad()  # so that no update uses it

    for name, param in plain.to(accelerator.device).eval().named_parameters():
        param.data = inner.get_parameter(name).detach().clone().to(dtype)
    expected = token_gradient(plain, tokens, torch.Tensor.backward), plain.get_parameter(V_PROJ).grad
    for name, ours, reference in zip(("one_hot", V_PROJ), (for_tokens, for_weight), expected, strict=True):
        difference = (ours.float() - reference.float()).norm() / reference.float().norm()
        accelerator.print(f"{name}: shape {tuple(ours.shape)}, relative difference from plain PyTorch {difference:.1e}")


if __name__ == "__main__":
    main()
