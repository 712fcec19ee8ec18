"""Reads gradients under accelerate, reducing them only once per update.

deepspeed --num_gpus 2 examples/with_accelerate.py
"""

import torch
from accelerate import Accelerator, DeepSpeedPlugin
from common import dataset, tiny_llama, use_cpu_if_no_gpu

import deepspeed_ext

deepspeed_ext.patch()

use_cpu_if_no_gpu()
config = {
    "train_micro_batch_size_per_gpu": 2,
    "gradient_accumulation_steps": 4,
    "zero_optimization": {"stage": 2},
    "deepspeed_ext": {"sync": "step"},
}
accelerator = Accelerator(gradient_accumulation_steps=4, deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=config))
model = tiny_llama()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
model, optimizer, loader = accelerator.prepare(model, optimizer, torch.utils.data.DataLoader(dataset(), batch_size=2))


def show_largest(engine):
    name, norm = max(engine.grads.norms().items(), key=lambda item: item[1])
    accelerator.print(f"update {engine.global_steps + 1}: the largest gradient is {name}'s, with norm {norm:.4f}")


# The update happens inside accelerator.backward, so the gradients are read in a step hook.
deepspeed_ext.get_engine(model).register_step_hook(show_largest)

for batch in loader:
    with accelerator.accumulate(model):
        optimizer.zero_grad()
        accelerator.backward(model(**batch).loss)
        optimizer.step()
