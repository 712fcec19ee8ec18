"""A plain LoRA fine-tuning under TRL, with a few corrupt rows. It knows nothing of deepspeed_ext.

    deepspeed-ext run --set monitor.samples=3 --set monitor.sample_tokens=24 -- \\
        deepspeed --num_gpus 1 examples/find_bad_data.py
    deepspeed-ext report grads.jsonl --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct

The rows are sentences of Python's language reference, which comes with the interpreter.
"""

import argparse
import base64
import json
import random
import re
from pathlib import Path
from pydoc_data.topics import topics

import huggingface_hub
import torch
import transformers
from common import use_cpu_if_no_gpu
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True  # or TRL reports each trainer that it builds

CORRUPTIONS = {
    "shuffled words": lambda text, rng: " ".join(rng.sample(words := text.split(), len(words))),
    "base64": lambda text, rng: base64.b64encode(text.encode()).decode()[:48],
    "wrong encoding": lambda text, rng: text[:40].encode().decode("utf-16-le", "ignore"),
    "typos": lambda text, rng: "".join(rng.choice("etaoinshr") if rng.random() < 0.15 else c for c in text[:100]),
    "reversed": lambda text, rng: text[:70][::-1],
    "one word repeated": lambda text, rng: " ".join([text.split()[1]] * 24),
}


def make_rows(seed: int, corrupt: int) -> tuple[list[str], dict[int, str]]:
    """The rows, and the kind of each corrupt one."""
    rng, text = random.Random(seed), " ".join(" ".join(topics.values()).split())
    sentences = dict.fromkeys(re.findall(r"(?<=\. )[A-Z][\w ,;()\"'-]{70,150}\.(?= [A-Z])", text))
    rows, kinds = rng.sample(list(sentences), 160), list(CORRUPTIONS)
    planted = {row: kinds[(corrupt * seed + n) % len(kinds)] for n, row in enumerate(rng.sample(range(160), corrupt))}
    return [CORRUPTIONS[planted[n]](row, rng) if n in planted else row for n, row in enumerate(rows)], planted


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--corrupt", type=int, default=4, help="how many of the 160 rows")
    parser.add_argument("--packing", action="store_true")
    parser.add_argument("--out", type=Path, default=Path("out/find_bad_data"))
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)
    options = parser.parse_args()
    rows, planted = make_rows(options.seed, options.corrupt)
    automatic = dict.fromkeys(["train_micro_batch_size_per_gpu", "gradient_accumulation_steps"], "auto")
    arguments = SFTConfig(
        options.out,
        deepspeed=automatic | {"gradient_clipping": "auto", "zero_optimization": {"stage": 2}},
        use_cpu=use_cpu_if_no_gpu(),
        bf16=False,
        seed=options.seed,
        num_train_epochs=1,
        learning_rate=2e-4,
        packing=options.packing,
        max_length=112,
        per_device_train_batch_size=1 if options.packing else 4,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
    )
    trainer = SFTTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32),
        arguments,
        train_dataset=Dataset.from_dict({"text": rows}),
        peft_config=LoraConfig(r=8, target_modules="all-linear"),
    )
    trainer.train()
    answers = [(kind, trainer.processing_class(rows[row]).input_ids) for row, kind in planted.items()]
    (options.out / "planted.json").write_text(json.dumps(answers))
    print("\n".join(f"Planted, {kind}: {rows[row]!r}" for row, kind in planted.items()))


if __name__ == "__main__":
    main()
