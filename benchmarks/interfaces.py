"""What a Hugging Face program does from its start to its saved model, beside stock DeepSpeed.

Each program runs from the top, under each package in turn, and every call of interest is timed where it stands. With
no ranks, it times how long Python takes to start. BENCH_CASES picks models, as in "small|experts".
"""

import collections
import contextlib
import gc
import logging
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import accelerate
import deepspeed
import peft
import torch
import torch.distributed as dist
import transformers
from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config
from transformers.models.llama.modeling_llama import LlamaMLP

import deepspeed_ext

from .measuring import DEVICE, IS_FIRST, ON_GPU, ROUNDS, finish_device_work, interleaved, report, save
from .trainers import BUCKET, TORCH_LINEAR, start

TOKENS, NEW_TOKENS = 32, 8
SETTLING, STEPS = 3, 3  # the first steps, timed together, and those after them


class Experts(torch.nn.ModuleList):
    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        """Takes 8 by the input's hash, so that the choice changes from step to step, as a router's does."""
        first = int(hidden.detach().float().sum().abs() * 1000)
        return sum(self[(first + 17 * number) % len(self)](hidden) for number in range(8)) / 8


class Mixture(transformers.LlamaForCausalLM):
    """Each expert has tensors of its own, as in models that bring their code with them."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        for layer in self.model.layers:
            layer.mlp = Experts(LlamaMLP(config) for _ in range(config.experts))
        self.post_init()


def sizes(hidden: int, inner: int, layers: int, vocabulary: int, **more: int) -> transformers.LlamaConfig:
    more |= {"hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": layers, "vocab_size": vocabulary}
    return transformers.LlamaConfig(**more, num_attention_heads=8)


MODELS = {  # the class, its sizes, and the rounds
    "small": (transformers.LlamaForCausalLM, sizes(128, 344, 4, 1024), 3),
    "large": (transformers.LlamaForCausalLM, sizes(1024, 2752, 4, 8192), 2),
    "lora": (transformers.LlamaForCausalLM, sizes(384, 1024, 8, 1024, lora_rank=8), 1),
    "experts": (Mixture, sizes(64, 32, 6, 1024, experts=128), 1),
}


class Program:
    """One package's runs on one saved model. Owns the times."""

    def __init__(self, who: str, kind: Any, folder: Path) -> None:
        self.is_ours, self.kind, self.folder = who == "ours", kind, folder
        self.times: dict[str, list[tuple[float, float]]] = collections.defaultdict(list)
        self.tokens = torch.randint(1024, (SETTLING + STEPS, 1, TOKENS), generator=torch.Generator().manual_seed(0))

    def with_engine(self, stage: int) -> None:
        config = self._config(stage)
        kept = HfDeepSpeedConfig(config)  # noqa: F841  (transformers holds it weakly)
        model = self._load(stage)
        with self._timed(f"initialize, stage {stage}"):
            engine = deepspeed.initialize(model=model, optimizer=self._optimizer(model), config=config)[0]

        def step(tokens: torch.Tensor) -> None:
            engine.backward(engine(input_ids=tokens, labels=tokens).loss)
            engine.step()

        self._train(step, f"engine, stage {stage}")
        for method in (engine.save_checkpoint, engine.load_checkpoint):
            with self._timed(f"{method.__name__}, stage {stage}"):
                method(self.folder / "checkpoint")
        if IS_FIRST:
            shutil.rmtree(self.folder / "checkpoint")
        if stage == 3:
            is_lora = isinstance(model, peft.PeftModel)
            with self._timed("generate"):
                lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
                model.eval().generate(input_ids=self.tokens[0].to(DEVICE), **lengths, pad_token_id=0)
            with self._timed("save_pretrained"):  # DeepSpeed's model has no weights to save
                weights = None if self.is_ours else engine._zero3_consolidated_16bit_state_dict(is_lora)
                model.save_pretrained(self.folder / "saved", state_dict=weights)
        engine.destroy()

    def with_accelerate(self) -> None:
        plugin = accelerate.DeepSpeedPlugin(hf_ds_config=self._config(3))
        accelerator = accelerate.Accelerator(deepspeed_plugin=plugin)
        model = self._load(3)
        with self._timed("accelerator.prepare"):
            model, optimizer = accelerator.prepare(model, self._optimizer(model))

        def step(tokens: torch.Tensor) -> None:
            accelerator.backward(model(input_ids=tokens, labels=tokens).loss)
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

        self._train(step, "accelerate")
        model.destroy()

    def with_trainer(self) -> None:
        options = {"per_device_train_batch_size": 1, "max_steps": SETTLING + STEPS, "bf16": True, "use_cpu": not ON_GPU}
        options |= {"save_strategy": "no", "disable_tqdm": True, "report_to": []}
        arguments = transformers.TrainingArguments(str(self.folder / "trainer"), deepspeed=self._config(3), **options)
        model, clock = self._load(3), StepClock()
        rows = [{"input_ids": row, "labels": row} for (row,) in self.tokens for _ in range(dist.get_world_size())]
        trainer = transformers.Trainer(
            model, arguments, train_dataset=rows, optimizers=(self._optimizer(model), None), callbacks=[clock]
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
        self.times["step: Trainer"] += map(elapsed, clock.ends[SETTLING - 1 :], clock.ends[SETTLING:])
        with self._timed("Trainer.save_model"):
            trainer.save_model()
        trainer.model_wrapped.destroy()

    def run(self, part: Callable[["Program"], None]) -> None:
        torch.nn.functional.linear, environment = TORCH_LINEAR, dict(os.environ)  # ZeRO-3 replaces it
        accelerate.PartialState(cpu=not ON_GPU)
        if self.is_ours:
            deepspeed_ext.patch()
        part(self)
        deepspeed_ext.unpatch()
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        accelerate.state.GradientState._reset_state()
        unset_hf_deepspeed_config()
        os.environ.clear()
        os.environ.update(environment)
        gc.collect()

    def _config(self, stage: int) -> dict[str, Any]:
        zero = {"stage": stage, "reduce_bucket_size": BUCKET, "stage3_gather_16bit_weights_on_model_save": True}
        batches = {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 1}
        return {**batches, "gradient_clipping": 1.0, "bf16": {"enabled": True}, "zero_optimization": zero}

    def _load(self, stage: int) -> Any:
        with self._timed("from_pretrained") if stage == 3 else contextlib.nullcontext():
            model = self.kind.from_pretrained(self.folder / "pretrained").train()
        if rank := getattr(model.config, "lora_rank", 0):
            with self._timed(f"get_peft_model, stage {stage}"):
                model = peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules="all-linear"))
        if self.kind is Mixture and not self.is_ours:
            deepspeed.utils.set_z3_leaf_modules(model, [Experts])
        return model

    def _optimizer(self, model: Any) -> torch.optim.Optimizer:
        return torch.optim.AdamW([param for param in model.parameters() if param.requires_grad], lr=1e-4, fused=True)

    def _train(self, step: Callable[[torch.Tensor], None], through: str) -> None:
        """All ranks have the same tokens. DeepSpeed's stage 2 needs that of them, to choose the same experts."""
        with self._timed(f"first steps: {through}"):
            for tokens in self.tokens[:SETTLING]:
                step(tokens.to(DEVICE))
        for tokens in self.tokens[SETTLING:]:
            with self._timed(f"step: {through}"):
                step(tokens.to(DEVICE))

    @contextlib.contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        begin = now()
        yield
        self.times[name].append(elapsed(begin, now()))


class StepClock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[tuple[float, float]] = []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.ends.append(now())


def now() -> tuple[float, float]:
    """The clock and this rank's processor time, once all ranks are here."""
    finish_device_work()
    dist.barrier()
    return time.perf_counter(), time.process_time()


def elapsed(begin: tuple[float, float], end: tuple[float, float]) -> tuple[float, float]:
    return end[0] - begin[0], end[1] - begin[1]


PARTS: list[Callable[[Program], None]] = [
    partial(Program.with_engine, stage=3),
    partial(Program.with_engine, stage=2),
    Program.with_accelerate,
    Program.with_trainer,
]


def compare(kind: Any, config: Any, rounds: int, folder: Path) -> dict[str, dict[str, float]]:
    if IS_FIRST:
        torch.manual_seed(0)
        kind(config).bfloat16().save_pretrained(folder / "pretrained")
    dist.barrier()
    programs = {who: Program(who, kind, folder) for who in ("stock", "ours")}
    for number in range(max(round(rounds * ROUNDS), 1)):
        for part in PARTS:
            for program in list(programs.values())[:: -1 if number % 2 else 1]:
                program.run(part)
    rows: dict[str, dict[str, float]] = collections.defaultdict(dict)
    for who, program in programs.items():
        for name, times in program.times.items():
            wall, processor = (1e3 * statistics.median(each) for each in zip(*times, strict=True))
            rows[name] |= {f"{who}_ms": wall, f"{who}_cpu_ms": processor}
    return {name: row | {"times_stock": row["stock_ms"] / row["ours_ms"]} for name, row in rows.items()}


def on_ranks() -> dict[str, dict[str, dict[str, float]]]:
    start()
    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    results = {}
    with tempfile.TemporaryDirectory() as own:
        dist.broadcast_object_list(shared := [own])
        compare(Mixture, sizes(64, 32, 1, 1024, experts=8), 0, Path(shared[0], "first"))  # loads code and libraries
        gc.freeze()  # or each collection would go through all that is imported
        for case in os.environ.get("BENCH_CASES", "|".join(MODELS)).split("|"):
            if case in MODELS:
                results[case] = compare(*MODELS[case], Path(shared[0], case))
                report(f"Interfaces: {case}", results[case])
        dist.barrier()
    return results


def start_up() -> dict[str, dict[str, dict[str, float]]]:
    """Up to the first optimizer, for which torch imports its compiler. `patch()` imports that sooner."""
    python = [sys.executable, "-c"]
    stock = "import accelerate, deepspeed, torch; torch.optim.SGD([torch.ones(1)])"
    commands = {
        "stock": [*python, stock],
        "patch()": [*python, f"import deepspeed_ext; deepspeed_ext.patch(); {stock}"],
        "deepspeed-ext run": [sys.executable, "-m", "deepspeed_ext.cli", "run", "--", *python, stock],
    }
    runs = {name: partial(subprocess.run, each, check=True, capture_output=True) for name, each in commands.items()}
    rows = interleaved(runs, rounds=3, warmup=0)
    for row in rows.values():
        row["times_stock"] = rows["stock"]["median_ms"] / row["median_ms"]
    report("Interfaces: start-up", rows)
    return {"start-up": rows}


if __name__ == "__main__":
    save(on_ranks() if "RANK" in os.environ else start_up())
