"""Stage 3 where the ranks take different paths, beside DeepSpeed with its usual workaround."""

import deepspeed
import torch
import torch.distributed as dist
from torch import nn

import deepspeed_ext

from .measuring import DEVICE, interleaved, report, save
from .trainers import BUCKET, TORCH_LINEAR, start

WIDTH, TOKENS, EXPERTS = 256, 32, 32


class MLP(nn.Module):
    def __init__(self, inner: int = 4 * WIDTH) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, inner, bias=False), nn.Linear(inner, WIDTH, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.down(torch.relu(self.up(x)))


class Experts(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.experts = nn.ModuleList(MLP(2 * WIDTH) for _ in range(EXPERTS))

    def forward(self, x: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        chosen = torch.randperm(EXPERTS, generator=generator)[:2].sort().values.tolist()
        return sum(self.experts[index](x) for index in chosen) / 2


class Mixture(nn.Module):
    def __init__(self, workaround: bool) -> None:
        super().__init__()
        self.shared = nn.ModuleList(MLP() for _ in range(4))
        self.routed = nn.ModuleList(Experts() for _ in range(4))
        if workaround:
            deepspeed.utils.set_z3_leaf_modules(self, [Experts])

    def forward(self, x: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        for shared, routed in zip(self.shared, self.routed, strict=True):
            x = routed(shared(x), generator)
        return x.square().mean()


class VisionLanguage(nn.Module):
    """Each batch has an image by the toss of a coin."""

    def __init__(self, workaround: bool) -> None:
        super().__init__()
        self.workaround = workaround
        self.tower, self.text = (nn.Sequential(*(MLP() for _ in range(depth))) for depth in (6, 12))

    def forward(self, x: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        if torch.rand((), generator=generator) < 0.5:
            x = x + self.tower(x)
        elif self.workaround:
            x = x + 0 * self.tower(x[:1])
        return self.text(x).square().mean()


class Run:
    def __init__(self, make_model: type[nn.Module], is_ours: bool) -> None:
        torch.nn.functional.linear = TORCH_LINEAR
        torch.manual_seed(0)
        self.model = model = make_model(workaround=not is_ours).to(DEVICE)
        # With the defaults, a model of this size would simply stay whole.
        zero = {"stage": 3, "reduce_bucket_size": BUCKET, "stage3_max_reuse_distance": 0}
        zero |= {"stage3_prefetch_bucket_size": 8 * WIDTH**2, "stage3_param_persistence_threshold": 0}
        config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero}
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
        package = deepspeed_ext if is_ours else deepspeed
        self.engine = package.initialize(model=model, optimizer=optimizer, config=config)[0]
        self.linear, self.generator = torch.nn.functional.linear, torch.Generator().manual_seed(dist.get_rank())

    def step(self) -> None:
        torch.nn.functional.linear = self.linear
        self.engine.backward(self.engine(torch.ones(TOKENS, WIDTH, device=DEVICE), self.generator))
        self.engine.step()

    def most_gathered(self) -> float:
        """In MiB, whenever a linear layer has run. DeepSpeed's count includes what is on its way, and so does ours."""
        params, peak = list(self.model.parameters()), [0]
        training = getattr(self.engine, "_training", None)

        def look(*unused: object) -> None:
            whole = sum(param.ds_numel for param in params if param.ds_status.name != "NOT_AVAILABLE")
            peak.append(max(whole, training.fetcher.gatherer.live_numel if training else 0))

        hooks = [each.register_forward_hook(look) for each in self.model.modules() if isinstance(each, nn.Linear)]
        for _ in range(3):
            self.step()
        for hook in hooks:
            hook.remove()
        return 4 * max(peak) / 2**20


def main() -> None:
    start()
    results = {}
    for case, make_model in {"experts": Mixture, "text-only batches": VisionLanguage}.items():
        runs = {"stock 3, with the workaround": Run(make_model, False), "ours 3": Run(make_model, True)}
        rows = results[case] = interleaved({name: run.step for name, run in runs.items()}, rounds=20, warmup=5)
        for name, run in runs.items():
            rows[name]["gathered_mib"] = run.most_gathered()
            run.engine.destroy()
        report(f"Different paths: {case}", rows)
    save(results)


if __name__ == "__main__":
    main()
