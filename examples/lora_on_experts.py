"""LoRA on the fused experts of a MoE under Trainer and ZeRO-3, then merging and saving the result.

deepspeed --num_gpus 2 examples/lora_on_experts.py [--out FOLDER]
"""

import argparse
from pathlib import Path

import peft
import torch
import transformers
from common import SIZES, dataset, use_cpu_if_no_gpu

import deepspeed_ext

deepspeed_ext.patch()

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", type=Path, default=Path("out/lora_on_experts"))
out = parser.parse_known_args()[0].out

torch.manual_seed(0)
experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "num_key_value_heads": 2}
base = transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**SIZES, **experts, use_cache=False))
lora = peft.LoraConfig(r=4, target_parameters=["experts.gate_up_proj", "experts.down_proj"])
model = peft.get_peft_model(base, lora)

config = {"train_micro_batch_size_per_gpu": "auto", "zero_optimization": {"stage": 3}}
arguments = transformers.TrainingArguments(
    out,
    deepspeed=config,
    use_cpu=use_cpu_if_no_gpu(),
    max_steps=8,
    learning_rate=0.05,
    save_strategy="no",
    report_to="none",
)
trainer = transformers.Trainer(model, arguments, train_dataset=dataset())
trainer.train()

tokens = dataset()[0]["input_ids"][None].to(arguments.device)
with torch.no_grad():
    with_adapter = model.eval()(input_ids=tokens).logits
    with model.disable_adapter():
        moved = (with_adapter - model(input_ids=tokens).logits).abs().max()

model.save_pretrained(out / "adapter", is_main_process=trainer.is_world_process_zero())
model.merge_and_unload().save_pretrained(out / "merged", is_main_process=trainer.is_world_process_zero())
trainer.accelerator.wait_for_everyone()

transformers.integrations.deepspeed.unset_hf_deepspeed_config()  # load it as a plain model
with torch.no_grad():
    reloaded = transformers.AutoModelForCausalLM.from_pretrained(out / "merged").to(arguments.device)(tokens).logits
difference = (reloaded - with_adapter).abs().max()
trainer.accelerator.print(f"Merged logits differ by at most {difference:.1e}; the adapter moved them by {moved:.1e}.")
