"""Trains only some rows of the embedding under Trainer and ZeRO-3, by editing its gradient.

deepspeed --num_gpus 2 examples/with_trainer.py
"""

import tempfile

from common import dataset, tiny_llama, use_cpu_if_no_gpu
from transformers import Trainer, TrainerCallback, TrainingArguments

import deepspeed_ext

deepspeed_ext.patch()

EMBEDDING, OLD_TOKENS = "model.embed_tokens.weight", 48


class FreezeOldTokens(TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        model.get_parameter(EMBEDDING).grad[:OLD_TOKENS] = 0


model = tiny_llama()
before = model.get_parameter(EMBEDDING).detach().clone()
config = {
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "zero_optimization": {"stage": 3},
}
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder, deepspeed=config, use_cpu=use_cpu_if_no_gpu(), max_steps=4, save_strategy="no", report_to="none"
    )
    trainer = Trainer(model, arguments, train_dataset=dataset(), callbacks=[FreezeOldTokens()])
    trainer.train()

changed = (model.get_parameter(EMBEDDING).detach().clone().cpu() != before).any(dim=1).nonzero()
trainer.accelerator.print(f"The embedding changed in rows {changed.min()} to {changed.max()}.")
