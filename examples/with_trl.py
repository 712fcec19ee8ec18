"""Trains with GRPO under ZeRO-3, and shows the parameter with the largest gradient at each update.

deepspeed --num_gpus 2 examples/with_trl.py
"""

import tempfile

import huggingface_hub
from common import number_tokenizer, tiny_llama, use_cpu_if_no_gpu
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

import deepspeed_ext
from deepspeed_ext.integrations.transformers import StepHookCallback

deepspeed_ext.patch()
huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True  # or TRL reports each trainer that it builds


def reward_large_numbers(completion_ids, **unused):
    return [sum(ids) / len(ids) for ids in completion_ids]


def show_largest(engine):
    name, norm = max(engine.grads.norms().items(), key=lambda item: item[1])
    if engine.global_rank == 0:
        print(f"update {engine.global_steps + 1}: the largest norm is {norm:.3g}, of {name}")


config = {
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "zero_optimization": {"stage": 3},
}
with tempfile.TemporaryDirectory() as folder:
    arguments = GRPOConfig(
        folder,
        deepspeed=config,
        use_cpu=use_cpu_if_no_gpu(),
        bf16=False,
        max_steps=3,
        num_generations=4,
        max_completion_length=4,
        save_strategy="no",
        report_to="none",
    )
    GRPOTrainer(
        tiny_llama(),
        reward_large_numbers,
        arguments,
        train_dataset=Dataset.from_dict({"prompt": [f"{number} {number + 1}" for number in range(3, 35)]}),
        processing_class=number_tokenizer(),
        callbacks=[StepHookCallback(show_largest)],
    ).train()
