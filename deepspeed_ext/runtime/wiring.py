"""Reads an engine's process groups and settings into the form that the reducer takes."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from deepspeed.moe.layer import MoE
from torch.utils._pytree import tree_leaves

from ..errors import RankMismatchError
from ..gradients.storage import full_shape
from ..log import announce
from ..ops.kernels import kernels_for
from ..reduction.agreement import Agreement, describe_ranks
from ..reduction.channel import Channel
from ..reduction.reducer import Wiring
from ..reduction.timeouts import inherit_world_timeout
from ..settings import Settings
from .stages import Stage

# On a CPU the reducer keeps its buffers, and DeepSpeed's default bucket would make them as large as most models.
_LARGEST_CPU_BUCKET = 1 << 24


def make_wiring(engine: Any, stage: Stage, settings: Settings) -> Wiring:
    params = list(engine.module.parameters())
    data_parallel = Channel.of(engine.seq_data_parallel_group or torch.distributed.group.WORLD)
    channels = dict.fromkeys([data_parallel, *map(stage.channel_of, params)])
    model_parts = model_parallel_channel(engine)
    inherit_world_timeout(
        [
            *(channel.group for channel in [*channels, model_parts] if channel is not None),
            engine.data_parallel_group,
            *(engine.expert_parallel_group or {}).values(),
        ]
    )
    wanted = settings.kernels
    if wanted is None and any(param.dtype == torch.float64 for param in params):
        wanted = "torch"
        announce("using torch operations in place of the native kernels, which do not take float64.")
    device = torch.empty(0, device=engine.device).device
    bucket_size = int(engine.zero_reduce_bucket_size())
    predivide = engine.gradient_predivide_factor()
    return Wiring(
        agreement=Agreement.of(max(channels, key=lambda channel: channel.size)),
        device=device,
        kernels_for=functools.cache(functools.partial(kernels_for, wanted=wanted)),
        bucket_size=min(bucket_size, _LARGEST_CPU_BUCKET) if device.type == "cpu" else bucket_size,
        paced=_may_communicate_in_backward(engine),
        predivide=predivide if predivide != 1 and engine.postscale_gradients() and engine.gradient_average else None,
        call_timeout=settings.call_timeout,
    )


def _may_communicate_in_backward(engine: Any) -> bool:
    """See Note [Rounds]. Any model might, and on stage 0 waiting for the end of backward costs no memory."""
    if not engine.zero_optimization() or communicating_modules(engine.module):
        return True
    return any(not getattr(param, "ds_persist", True) for param in engine.module.parameters())


def model_parallel_channel(engine: Any) -> Channel | None:
    """The ranks that hold the other parts of this rank's model, under tensor or pipeline parallelism."""
    mpu = engine.mpu
    if mpu is None or hasattr(mpu, "initialize_sequence_parallel") or not hasattr(mpu, "get_model_parallel_group"):
        return None
    channel = Channel.of(mpu.get_model_parallel_group())
    return channel if channel.size > 1 else None


def communicating_modules(model: torch.nn.Module) -> list[torch.nn.Module]:
    """Those whose backward runs collectives among data-parallel ranks. See Note [Rounds]."""
    return [module for module in model.modules() if isinstance(module, MoE | torch.nn.SyncBatchNorm)]


def pace_at_communicating_modules(model: torch.nn.Module, pace: Callable[[int], None]) -> list[Any]:
    modules = communicating_modules(model)
    numel = sum(param.numel() for param in model.parameters() if param.requires_grad) // max(len(modules), 1)

    def watch_output(module: torch.nn.Module, inputs: Any, output: Any) -> None:
        if (first := tree_leaves(output)[0]).requires_grad:
            first.register_hook(lambda grad: pace(numel))

    return [module.register_forward_hook(watch_output) for module in modules]


def check_ranks_start_alike(engine: Any, stage: Stage, settings: Settings, wiring: Wiring) -> None:
    facts = [
        f"ZeRO stage {int(engine.zero_optimization_stage())}",
        f"a bucket size of {wiring.bucket_size}",
        f"{engine.gradient_accumulation_steps()} accumulation steps",
        f"sync {settings.sync}, on_nonfinite {settings.on_nonfinite}",
        f"a record every {settings.monitor.every} updates" if settings.monitor else "no monitor",
        f"{len(stage.slots)} parameters to train",
        *(f"{slot.name} of shape {tuple(full_shape(slot.param))}, sent as {slot.comm_dtype}" for slot in stage.slots),
    ]
    wiring.agreement.note("\n".join(facts), "")
    try:
        wiring.agreement.meet("start the engine")
    except RankMismatchError:
        by_fact = zip(*wiring.agreement.collect(facts), strict=False)
        differing = next((list(values) for values in by_fact if len(set(values)) > 1), None)
        if differing is None:
            raise
        told = describe_ranks(wiring.agreement.channel, differing, lambda ranks, fact: f"{fact} on {ranks}")
        raise RankMismatchError(f"Ranks were given different models or configs: {told}.") from None
