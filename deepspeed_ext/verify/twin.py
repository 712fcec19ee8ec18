"""The single-process twin: plain PyTorch, with fp32 master weights, on the micro-batches of all ranks."""

from dataclasses import dataclass, field

import torch

from .config import LOSS_SCALE, Config, is_enabled
from .model import Size, Transformer

UPDATES = 3
Tensors = dict[str, torch.Tensor]

_DTYPES = {
    **dict.fromkeys(["bf16", "bfp16", "bfloat16"], torch.bfloat16),
    **dict.fromkeys(["fp16", "half", "float16"], torch.float16),
}


@dataclass
class Trace:
    """Each update's gradients and their norm before clipping, and the last weights, as far as a run shows them."""

    gradients: list[Tensors] = field(default_factory=list)
    norms: list[float] = field(default_factory=list)
    weights: Tensors = field(default_factory=dict)


def weight_dtype(config: Config) -> torch.dtype:
    if is_enabled(config, "bf16", "bfloat16"):
        return torch.bfloat16
    return torch.float16 if is_enabled(config, "fp16") else torch.float32


def autocast_dtype(config: Config, device: torch.device) -> torch.dtype | None:
    if not is_enabled(config, "torch_autocast"):
        return None
    return _named(config["torch_autocast"].get("dtype")) or torch.get_autocast_dtype(device.type)


def coarsest_dtype(config: Config, device: torch.device) -> torch.dtype:
    """Of all in which gradients are computed, summed or sent."""
    named = [config.get("communication_data_type"), config.get("data_types", {}).get("grad_accum_dtype")]
    dtypes = filter(None, [weight_dtype(config), autocast_dtype(config, device), *map(_named, named)])
    return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)


def _named(name: object) -> torch.dtype | None:
    return _DTYPES.get(str(name).lower().removeprefix("torch."))


def first_weights(config: Config, size: Size) -> Tensors:
    return {name: p.detach().to(weight_dtype(config)).float() for name, p in Transformer(size).named_parameters()}


def counterpart(config: Config, params: list[torch.Tensor]) -> torch.optim.Optimizer | None:
    """torch's own optimizer for the config's, if it has one."""
    kind, settings = config["optimizer"]["type"].lower(), dict(config["optimizer"]["params"])
    if kind == "sgd":
        return torch.optim.SGD(params, **settings)
    if kind not in ("adam", "adamw") or not settings.pop("bias_correction", True):
        return None
    is_decoupled = kind == "adamw" or settings.get("adam_w_mode", True)
    default_decay = 0.01 if is_decoupled and settings.get("torch_adam") else 0.0
    shared = {key: settings[key] for key in ("lr", "eps", "amsgrad") if key in settings}
    first, second = settings.get("betas", (0.9, 0.999))
    return (torch.optim.AdamW if is_decoupled else torch.optim.Adam)(
        params, betas=(float(first), float(second)), weight_decay=settings.get("weight_decay", default_decay), **shared
    )


def train_twin(config: Config, size: Size, ranks: int, device: torch.device) -> Trace:
    """With an optimizer that torch does not have, it can only tell the first update's gradients."""
    masters = {name: weight.to(device) for name, weight in first_weights(config, size).items()}
    optimizer, trace = counterpart(config, list(masters.values())), Trace()
    model = Transformer(size).to(device, weight_dtype(config))
    micro_steps, autocast = config["gradient_accumulation_steps"], autocast_dtype(config, device)
    loss_scale = LOSS_SCALE if torch.float16 in (weight_dtype(config), autocast) else 1
    divisor = loss_scale * (1 if config.get("gradient_allreduce_op") == "sum" else ranks)
    for update in range(UPDATES):
        for name, param in model.named_parameters():
            param.detach().copy_(masters[name])
        sums = [torch.zeros_like(master) for master in masters.values()]
        for number in range(update * micro_steps, (update + 1) * micro_steps):
            for rank in range(ranks):
                with torch.autocast(device.type, autocast, enabled=autocast is not None):
                    loss = model(size.tokens(number, rank).to(device))
                grads = torch.autograd.grad(loss * loss_scale / micro_steps, list(model.parameters()))
                for total, grad in zip(sums, grads, strict=True):
                    total += grad.float() / divisor
        for master, total in zip(masters.values(), sums, strict=True):
            master.grad = total
        trace.gradients.append({name: total.to("cpu", copy=True) for name, total in zip(masters, sums, strict=True)})
        limit = config["gradient_clipping"] or torch.inf
        trace.norms.append(torch.nn.utils.clip_grad_norm_(masters.values(), limit).item())
        if optimizer is None:
            return trace
        optimizer.step()
    trace.weights = {name: master.cpu() for name, master in masters.items()}
    return trace
