"""Fine-tunes SmolLM2-135M under ZeRO-3, with torch's Muon for the matrices and AdamW for the rest.

    deepspeed --num_gpus 2 examples/with_muon.py [--model NAME] [--steps 20]

The text is the beginning of Python's language reference, which comes with the interpreter.
"""

import argparse
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import transformers
from torch.overrides import TorchFunctionMode

import deepspeed_ext

ROWS, LENGTH = 2, 64


class InTurn(torch.optim.Optimizer):
    """DeepSpeed takes one optimizer, so this makes one of several."""

    def __init__(self, *optimizers):
        self.optimizers = optimizers
        super().__init__([group for optimizer in optimizers for group in optimizer.param_groups], {})

    def step(self, closure=None):
        groups = iter(self.param_groups)  # load_state_dict replaces the groups and the state
        for optimizer in self.optimizers:
            optimizer.param_groups, optimizer.state = [next(groups) for _ in optimizer.param_groups], self.state
            optimizer.step()


class QuickerOnACpu(TorchFunctionMode):
    """Muon multiplies in bf16, which many CPUs do up to 50 times as slowly as fp32. A GPU has no need of this."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (torch.addmm, torch.Tensor.matmul) and args[0].is_cpu and args[0].dtype == torch.bfloat16:
            return function(*(arg.float() for arg in args), **(kwargs or {})).bfloat16()
        return function(*args, **(kwargs or {}))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--local_rank", help=argparse.SUPPRESS)
options = parser.parse_args()

tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
text = torch.tensor(tokenizer(" ".join(" ".join(topics.values()).split())[:800]).input_ids)
model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).train()

matrices = [param for name, param in model.named_parameters() if param.ndim == 2 and ".layers." in name]
rest = [param for name, param in model.named_parameters() if param.ndim != 2 or ".layers." not in name]
optimizer = InTurn(
    torch.optim.Muon(matrices, lr=1e-4, adjust_lr_fn="match_rms_adamw"), torch.optim.AdamW(rest, lr=1e-4)
)
config = {"train_micro_batch_size_per_gpu": ROWS, "gradient_clipping": 1.0, "zero_optimization": {"stage": 3}}
engine, *_ = deepspeed_ext.initialize(model=model, optimizer=optimizer, config=config)

generator = torch.Generator().manual_seed(dist.get_rank())
for step in range(1, options.steps + 1):
    starts = torch.randint(len(text) - LENGTH, (ROWS, 1), generator=generator)
    tokens = text[starts + torch.arange(LENGTH)].to(engine.device)
    loss = engine(input_ids=tokens, labels=tokens, use_cache=False).loss
    engine.backward(loss)
    with QuickerOnACpu():
        engine.step()
    dist.all_reduce(loss := loss.detach())
    if dist.get_rank() == 0:
        print(f"step {step:3} of {options.steps}  loss {loss.item() / dist.get_world_size():.3f}", flush=True)

states = optimizer.state.values()
size = sum(tensor.nbytes for state in states for tensor in state.values())
print(f"Rank {dist.get_rank()} steps {len(states)} parameters, and has {size / 2**20:.0f} MiB of state.", flush=True)
