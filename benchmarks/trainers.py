"""The benchmark models, and one training step of each under every engine."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import deepspeed
import peft
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import deepspeed_ext
from deepspeed_ext.comm.group import CommGroup

from .measuring import DEVICE, interleaved, traffic_of

BUCKET = 5_000_000
TORCH_LINEAR = torch.nn.functional.linear
SIZES = {
    "dense": {"hidden_size": 512, "intermediate_size": 1376, "num_hidden_layers": 8, "vocab_size": 4096},
    "lora": {"hidden_size": 128, "intermediate_size": 344, "num_hidden_layers": 24, "vocab_size": 1024},
}


def start() -> None:
    torch.set_num_threads(1)
    deepspeed.init_distributed()
    logging.getLogger("deepspeed_ext").setLevel(logging.ERROR)


def build_model(kind: str) -> Any:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**SIZES[kind], num_attention_heads=8, use_cache=False)
    model = transformers.LlamaForCausalLM(config)
    if kind == "lora":
        model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear"))
    return model.to(DEVICE).train()


class Trainer:
    """`name` is "no communication", "DDP", "FSDP2", or "stock" or "ours" and a stage, as in "ours 3"."""

    def __init__(
        self, name: str, kind: str, tokens: int = 32, gas: int = 1, sends: bool = True, **settings: Any
    ) -> None:
        torch.nn.functional.linear = TORCH_LINEAR
        self.gas, self.sends = gas, sends
        self.generator, self.shape = torch.Generator().manual_seed(dist.get_rank()), (1, tokens)
        self.model = model = build_model(kind)
        self.vocabulary = SIZES[kind]["vocab_size"]
        if name == "FSDP2":
            mesh = init_device_mesh(DEVICE.type, (dist.get_world_size(),))
            for module in [*(m for m in model.modules() if type(m).__name__ == "LlamaDecoderLayer"), model]:
                fully_shard(module, mesh=mesh)
        self.params = [param for param in model.parameters() if param.requires_grad]
        self.optimizer = torch.optim.AdamW(self.params, lr=1e-4, fused=True)
        self.engine = None
        if name == "DDP":
            self.model = torch.nn.parallel.DistributedDataParallel(model)
        elif name[-1] in "0123" and name != "FSDP2":
            config = {
                "train_micro_batch_size_per_gpu": 1,
                "gradient_accumulation_steps": gas,
                "gradient_clipping": 1.0,
                "zero_optimization": {"stage": int(name[-1]), "reduce_bucket_size": BUCKET},
                "deepspeed_ext": {"kernels": "native", **settings},
            }
            package = deepspeed_ext if name.startswith("ours") else deepspeed
            self.engine = self.model = package.initialize(model=model, optimizer=self.optimizer, config=config)[0]
        self.linear = torch.nn.functional.linear  # ZeRO-3 replaces it for the whole process

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        uses_sends = CommGroup.uses_sends
        torch.nn.functional.linear = self.linear
        if not self.sends:
            CommGroup.uses_sends = lambda self, tensor: False
        yield
        CommGroup.uses_sends = uses_sends

    def loss(self) -> torch.Tensor:
        tokens = torch.randint(self.vocabulary, self.shape, generator=self.generator).to(DEVICE)
        return self.model(input_ids=tokens, labels=tokens).loss

    def step(self) -> None:
        with self.active():
            for _ in range(self.gas):
                if self.engine is None:
                    self.loss().backward()
                else:
                    self.engine.backward(self.loss())
                    self.engine.step()
            if self.engine is None:
                torch.nn.utils.clip_grad_norm_(self.params, 1.0)
                self.optimizer.step()
                self.optimizer.zero_grad()

    def destroy(self) -> None:
        if self.engine is not None:
            self.engine.destroy()
        vars(self).clear()


def compare_steps(trainers: dict[str, Trainer], rounds: int, **options: Any) -> dict[str, dict[str, float]]:
    """Each one's step time and traffic. The trainers are destroyed."""
    rows = interleaved({name: trainer.step for name, trainer in trainers.items()}, rounds, **options)
    for name, trainer in trainers.items():
        rows[name] |= traffic_of(trainer.step)
        trainer.destroy()
    return rows
