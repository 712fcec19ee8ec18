"""Logs each parameter's gradient norm under accelerate and ZeRO-3. The loop is the one that you would write for DDP.

deepspeed --num_gpus 2 examples/with_accelerate.py
"""

import torch
from accelerate import Accelerator, DeepSpeedPlugin
from common import dataset, tiny_llama, use_cpu_if_no_gpu

import deepspeed_ext

deepspeed_ext.patch()

use_cpu_if_no_gpu()
config = {
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "zero_optimization": {"stage": 3},
}
accelerator = Accelerator(gradient_accumulation_steps=4, deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=config))
model = tiny_llama()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
model, optimizer, loader = accelerator.prepare(model, optimizer, torch.utils.data.DataLoader(dataset(), batch_size=2))

for batch in loader:
    with accelerator.accumulate(model):
        accelerator.backward(model(**batch).loss)
        if accelerator.sync_gradients:
            for name, param in accelerator.unwrap_model(model).named_parameters():
                accelerator.print(f"  {name}: {param.grad.norm():.4f}")
            accelerator.print(f"all together: {accelerator.clip_grad_norm_(model.parameters(), 0.5):.4f}")
        optimizer.step()
        optimizer.zero_grad()
