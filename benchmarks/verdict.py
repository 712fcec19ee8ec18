"""How often the report's verdict is right, on faults that are planted in fine-tunings of three pretrained models.

All runs share one process. The monitor's files are kept, and a run that is there already is only read again.
`BENCH_SEEDS` picks the seeds: the verdict's thresholds were tuned on seed 0.
"""

import copy
import functools
import json
import os
import random
import re
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import peft
import torch
import transformers

import deepspeed_ext
from deepspeed_ext.monitor.history import read_history
from deepspeed_ext.monitor.verdict import judge

from .measuring import DEVICE, report, save, say

FOLDER = Path("out/verdict")
SEEDS = [int(seed) for seed in os.environ.get("BENCH_SEEDS", "1,2").split(",")]
STEPS, WARMUP, ROWS, WORDS = 24, 3, 4, 14
FAULTS = {  # and the cause that each must get
    "rate too high": "The rate is too high",
    "rate too low": "The rate is too low",
    "no gradient": "No gradient",
    "no movement": "No movement",
    "clipping": "Clipping at every step",
    "NaN": "NaN or Inf",
    "bad rows": "Bad rows",
}
CLEAN_RUNS = 4  # for each task and seed
SUBJECTS = ["specialnames", "typesseq", "compound"]  # of the language reference, and the classifier's labels
CORRUPTIONS: list[Callable[[list[str], random.Random], str]] = [
    lambda words, rng: " ".join(rng.sample(words, len(words))),
    lambda words, rng: " ".join(words[:8])[::-1],
    lambda words, rng: "".join(rng.choice("etaoinshr") if rng.random() < 0.2 else c for c in " ".join(words[:9])),
]

Row = tuple[str, str, int]  # a sentence, the same as the model is to write it, and its subject


class Task(NamedTuple):
    name: str
    kind: Any
    rates: list[float]  # usual ones
    block: str  # the pattern of a block's name
    lora: list[str] | None
    left_out: tuple[str, ...] = ()


TASKS = {
    "classification": Task(
        "sentence-transformers/all-MiniLM-L6-v2",
        transformers.AutoModelForSequenceClassification,
        [2e-5, 5e-5, 1e-4],
        r"layer\.\d+",
        None,
        ("bad rows",),  # it has learned too little to be surprised by a row
    ),
    "next token": Task(
        "distilbert/distilgpt2", transformers.AutoModelForCausalLM, [1e-4, 3e-4, 1e-3], r"h\.\d+", ["c_attn", "c_fc"]
    ),
    "text to text": Task(
        "google/flan-t5-small",
        transformers.AutoModelForSeq2SeqLM,
        [2e-4, 5e-4, 1e-3],
        r"[a-z]+coder\.block\.\d+",
        ["q", "v"],
    ),
}


@functools.lru_cache(maxsize=1)
def pretrained(name: str) -> tuple[Any, Any]:
    task = TASKS[name]
    tokenizer = transformers.AutoTokenizer.from_pretrained(task.name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    options = {"num_labels": len(SUBJECTS)} if name == "classification" else {}
    torch.manual_seed(0)
    return task.kind.from_pretrained(task.name, dtype=torch.float32, **options), tokenizer


def draw_rows(rng: random.Random, bad: int) -> tuple[list[Row], list[int]]:
    sentences = {
        " ".join(sentence.split()[:WORDS]): subject
        for subject, key in enumerate(SUBJECTS)
        for sentence in re.findall(r"(?<=\. )[A-Z][a-zA-Z ,;'-]{60,}", " ".join(topics[key].split()))
    }
    rows = [(text, text, sentences[text]) for text in rng.sample(list(sentences), STEPS * ROWS)]
    places = rng.sample(range(len(rows)), bad)
    for place in places:
        text, _, subject = rows[place]
        rows[place] = text, rng.choice(CORRUPTIONS)(text.split(), rng), subject
    return rows, places


def inputs_for(name: str, tokenizer: Any, rows: list[Row]) -> dict[str, torch.Tensor]:
    encode = functools.partial(tokenizer, padding=True, return_tensors="pt")
    sources, targets, subjects = map(list, zip(*rows, strict=True))
    batch = encode(targets)
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    if name == "classification":
        labels = torch.tensor(subjects)
    elif name == "text to text":
        batch = encode(["Add the missing words: " + " ".join(text.split()[::2]) for text in sources])
    return {key: value.to(DEVICE) for key, value in {**batch, "labels": labels}.items()}


def train(name: str, fault: str, seed: str, path: Path) -> dict[str, Any]:
    """Returns what was planted."""
    task, (original, tokenizer), rng = TASKS[name], pretrained(name), random.Random(f"{name} {fault} {seed}")
    torch.manual_seed(rng.getrandbits(32))
    model = copy.deepcopy(original)
    if task.lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=16, target_modules=task.lora))
    params = {key: param for key, param in model.named_parameters() if param.requires_grad}
    block = rng.choice(sorted({found[0] for key in params if (found := re.search(task.block, key))}))
    victims = [key for key in params if f"{block}." in key]
    rate, limit = rng.choice(task.rates), rng.choice([1e-3, 3e-3, 1e-2]) if fault == "clipping" else 1.0
    factors = {"rate too high": rng.choice([100, 200, 1000]), "rate too low": rng.choice([1e-2, 5e-3, 1e-3])}
    if (factor := (factors | {"no movement": 0}).get(fault)) is not None:
        apart = victims
    else:  # a head or LoRA's second factors may well have a higher rate
        apart, factor = [key for key in params if re.search("classifier|lora_B", key)], rng.choice([1, 1, 4, 10])
    groups = [
        {"params": [param for key, param in params.items() if key not in apart], "lr": rate},
        {"params": [params[key] for key in apart], "lr": rate * factor},
    ]
    optimizer = torch.optim.AdamW(groups, weight_decay=rng.choice([0, 0.01]), fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, WARMUP, rng.choice([STEPS, 10 * STEPS]))
    config = {
        "train_micro_batch_size_per_gpu": ROWS,
        "gradient_clipping": limit,
        "deepspeed_ext": {"monitor": {"path": path, "samples": 3, "sample_tokens": 32}},
    }
    for key in victims if fault == "no gradient" else ():  # as a stray `detach()` or a closed gate would
        params[key].register_hook(torch.zeros_like)
    spoiled_step = rng.randrange(2, STEPS) if fault == "NaN" else None
    rows, bad = draw_rows(rng, 3 * (fault == "bad rows"))
    engine, *_ = deepspeed_ext.initialize(
        model=model.train(), optimizer=optimizer, lr_scheduler=schedule, config=config
    )
    for step in range(STEPS):
        if step == spoiled_step:  # as the root of a zero would give
            hook = params[victims[0]].register_hook(lambda grad: grad / 0)
        engine.backward(engine(**inputs_for(name, tokenizer, rows[step * ROWS :][:ROWS])).loss)
        engine.step()
        if step == spoiled_step:
            hook.remove()
    engine.destroy()
    names = {"clipping": [], "bad rows": [], "NaN": victims[:1], "clean": []}.get(fault, victims)
    return {"names": names, "rows": [[place // ROWS + 1, place % ROWS] for place in bad]}


def verdict_is_right(name: str, fault: str, seed: str) -> bool:
    """For a fault: its cause comes first, and names some of the planted parameters or rows, and nothing else."""
    path = FOLDER / f"{name} {fault} {seed}.jsonl".replace(" ", "_")
    if not (answer := path.with_suffix(".json")).exists():
        path.unlink(missing_ok=True)
        answer.write_text(json.dumps(train(name, fault, seed, path)))
    planted, causes = json.loads(answer.read_text()), judge(read_history(path).runs[-1]).causes
    say(f"{name}, {fault}, seed {seed}: {'; '.join(cause.title for cause in causes) or 'nothing stands out'}")
    if fault == "clean" or not causes:
        return fault == "clean" and not causes
    first = causes[0]
    if first.title != FAULTS[fault]:
        return False
    if fault == "NaN":
        return f"in {planted['names'][0]} " in first.evidence
    return set(first.names) <= set(planted["names"]) and all(
        [each.step, each.sample.row] in planted["rows"] for each in first.samples
    )


def main() -> None:
    rows = {fault: {"runs": 0, "right": 0} for fault in [*FAULTS, "clean"]}
    for name, task in TASKS.items():
        cases = [(fault, str(seed)) for seed in SEEDS for fault in FAULTS if fault not in task.left_out]
        for fault, seed in cases + [("clean", f"{seed}-{n}") for seed in SEEDS for n in range(CLEAN_RUNS)]:
            rows[fault]["runs"] += 1
            rows[fault]["right"] += verdict_is_right(name, fault, seed)
    report("Verdicts", rows)
    save({"verdicts": rows})


if __name__ == "__main__":
    main()
