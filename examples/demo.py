"""Fine-tunes a Llama under ZeRO-3 and shows its gradients.

    deepspeed --num_gpus 2 examples/demo.py [--model HuggingFaceTB/SmolLM2-135M-Instruct]

The text is Python's own language reference, which comes with the interpreter. A pretrained model gets only
its first pages, so that a few steps show the loss falling.
"""

import argparse
import os
import re
import statistics
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import transformers

import deepspeed_ext
from deepspeed_ext.ops.kernels import kernels_for

TEXT = " ".join(re.sub(r"[-=*+~|]{3,}", " ", " ".join(topics.values())).split())  # with no rules under headings


def load(name: str | None) -> tuple[torch.nn.Module, torch.Tensor]:
    """The model, and the text as its tokens."""
    if name:
        tokens = transformers.AutoTokenizer.from_pretrained(name)(TEXT[:6000]).input_ids
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), torch.tensor(tokens)
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 344, "num_hidden_layers": 3, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=256, **sizes))
    return model, torch.tensor(list(TEXT.encode()))


def say(text: str = "") -> None:
    if os.environ.get("RANK", "0") == "0":
        print(text, flush=True)


def corrupt_one_sample(tokens: torch.Tensor, step: int) -> None:
    """Nothing tells the monitor. Its report finds the sample from the gradients."""
    rank, row = dist.get_world_size() - 1, 5
    if dist.get_rank() == rank:
        tokens[row] = 255
    say(f"step {step:4}: row {row} of rank {rank} is overwritten with one byte, for the report to find")


def show_gradients(engine) -> None:
    stats = engine.grads.stats()
    say(f"\n{'parameter':50}{'norm':>10}{'largest':>10}{'zeros':>8}")
    for name, row in list(stats.items())[:30]:
        say(f"{name:50}{row.norm:10.4f}{row.max_abs:10.4f}{row.zero_fraction:8.0%}")
    if len(stats) > 30:
        say(f"and {len(stats) - 30} more")
    name = next((name for name in stats if "v_proj" in name), next(iter(stats)))
    say(f"\nThe full gradient of {name} has shape {tuple(engine.grads.full(name).shape)}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a pretrained model's name or folder; a small new one by default")
    parser.add_argument("--steps", type=int, help="150 by default, or 20 for a pretrained model")
    parser.add_argument("--records", type=Path, default=Path("out/demo/grads.jsonl"))
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)
    options = parser.parse_args()
    steps = options.steps or (20 if options.model else 150)
    rows, length, rate = (2, 64, 5e-5) if options.model else (8, 64, 2e-3)

    model, text = load(options.model)
    config = {
        "train_micro_batch_size_per_gpu": rows,
        "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 1000},
        "deepspeed_ext": {"monitor": {"every": 1, "path": options.records, "samples": 3}},
    }
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate, fused=True)
    say("Starting the engine. The first run on a machine compiles kernels, for a minute or two.")
    engine, *_ = deepspeed_ext.initialize(model=model.train(), optimizer=optimizer, config=config)
    if dist.get_rank() == 0:
        options.records.unlink(missing_ok=True)  # the monitor appends
    say(f"Training {options.model or 'a small Llama'} under ZeRO-3 on {dist.get_world_size()} ranks.")

    generator, losses = torch.Generator().manual_seed(dist.get_rank()), []
    for step in range(1, steps + 1):
        starts = torch.randint(len(text) - length, (rows, 1), generator=generator)
        tokens = text[starts + torch.arange(length)].to(engine.device)
        if not options.model and step == steps * 2 // 3:
            corrupt_one_sample(tokens, step)
        loss = engine(input_ids=tokens, labels=tokens, use_cache=False).loss
        engine.backward(loss)
        dist.all_reduce(loss := loss.detach())
        losses.append(loss.item() / dist.get_world_size())
        if step in (1, steps) or step % max(steps // 10, 1) == 0:
            say(f"step {step:4} of {steps}  loss {statistics.mean(losses):.3f}")
            losses.clear()
        if step == steps:
            show_gradients(engine)
        engine.step()
    say(f"The buckets were reduced through the {kernels_for(engine.device)} kernels, on {engine.device.type}.")


if __name__ == "__main__":
    main()
