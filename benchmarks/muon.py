"""The whole step with Muon, beside DDP and DeepSpeed's own Muon, and the optimizer's state on each rank.

torch.optim.Muon multiplies in bf16. A CPU without such instructions does that up to 50 times as slowly as fp32, which
drowns all else and takes hours, so nothing is measured there.
"""

from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.runtime.zero.muon.original_muon import SingleDeviceMuonWithAuxAdam

import deepspeed_ext
from deepspeed_ext.optim.nested import tensors_in
from deepspeed_ext.optim.tree import OptimizerTree

from .measuring import DEVICE, ON_GPU, interleaved, report, save
from .trainers import BUCKET, SIZES, TORCH_LINEAR, Trainer, build_model, start

# "standard" is the iteration of torch.optim.Muon. "gram" is DeepSpeed's default, which needs fewer products.
ENGINES = ["DDP", "stock 2", "ours 2", "stock 3", "ours 3", "stock 2, gram", "ours 2, gram"]


class InTurn(torch.optim.Optimizer):
    def __init__(self, *optimizers: torch.optim.Optimizer) -> None:
        self.optimizers = optimizers
        super().__init__([group for optimizer in optimizers for group in optimizer.param_groups], {})

    def step(self, closure: Any = None) -> Any:
        for optimizer in self.optimizers:
            optimizer.step()


def make_optimizer(model: torch.nn.Module, is_gram: bool) -> torch.optim.Optimizer:
    """The parameters are divided as DeepSpeed divides them for its own."""
    matrices = [param for name, param in model.named_parameters() if param.ndim == 2 and ".layers." in name]
    rest = [param for name, param in model.named_parameters() if param.ndim != 2 or ".layers." not in name]
    if is_gram:
        groups = [{"params": matrices, "use_muon": True, "lr": 1e-4}, {"params": rest, "use_muon": False, "lr": 1e-4}]
        return SingleDeviceMuonWithAuxAdam(groups)
    return InTurn(torch.optim.Muon(matrices, lr=1e-4), torch.optim.AdamW(rest, lr=1e-4, fused=True))


class MuonTrainer(Trainer):
    def __init__(self, name: str, kind: str) -> None:
        torch.nn.functional.linear = TORCH_LINEAR
        self.gas, self.sends, self.vocabulary = 1, True, SIZES[kind]["vocab_size"]
        self.generator, self.shape = torch.Generator().manual_seed(dist.get_rank()), (1, 32)
        model, is_gram = build_model(kind), name.endswith("gram")
        self.params, self.optimizer, self.engine = list(model.parameters()), make_optimizer(model, is_gram), None
        if name == "DDP":
            self.model = torch.nn.parallel.DistributedDataParallel(model)
        else:
            zero = {"stage": int(name.split()[1][0]), "reduce_bucket_size": BUCKET}
            config = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 1.0, "zero_optimization": zero}
            if name.startswith("ours"):
                self.engine = deepspeed_ext.initialize(model=model, optimizer=self.optimizer, config=config)[0]
            else:
                zero["reduce_scatter"] = zero["stage"] < 3  # DeepSpeed refuses it with Muon on stage 3
                options = {"lr": 1e-4, "ns_method": "gram" if is_gram else "standard", "torch_adam": True}
                config["optimizer"] = {"type": "Muon", "params": options}
                self.engine = deepspeed.initialize(model=model, model_parameters=self.params, config=config)[0]
            self.model, self.optimizer = self.engine, self.engine.basic_optimizer
        self.linear = torch.nn.functional.linear

    def state_mib(self) -> float:
        """On the rank that has most."""
        states = [list(member.state.values()) for member in OptimizerTree(self.optimizer).members.values()]
        training = getattr(self.engine, "_training", None)  # whose optimizer shows whole states that it does not hold
        held = training.stage.state_tensors() if training else [tensor for _, tensor in tensors_in(states)]
        size = torch.tensor(sum(tensor.nbytes for tensor in held), device=DEVICE)
        dist.all_reduce(size, dist.ReduceOp.MAX)
        return size.item() / 2**20


def main() -> None:
    start()
    if not ON_GPU and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        report("Step with Muon: left out, because this CPU has no fast bf16 products", {})
        save({})
        return
    if not ON_GPU:
        torch.compiler.set_stance("force_eager")  # DeepSpeed's Muon would be compiled, and torch's is not
    trainers = {name: MuonTrainer(name, "dense") for name in ENGINES}
    rows = interleaved({name: trainer.step for name, trainer in trainers.items()}, 25 if ON_GPU else 3, title="Muon")
    for name, trainer in trainers.items():
        rows[name]["state_mib"] = trainer.state_mib()
        if trainer.engine is not None:  # shows what each one clips
            rows[name]["clipped_norm"] = float(trainer.engine.get_global_grad_norm())
        trainer.destroy()
    report("Step with Muon", rows)
    save({"dense": rows})


if __name__ == "__main__":
    main()
