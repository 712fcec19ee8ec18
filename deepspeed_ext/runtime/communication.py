"""Reads an engine's process groups and settings into the form that the reducer takes."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from deepspeed.moe.layer import MoE

from .._torch import tree_leaves
from ..comm.context import CommContext, Pacing
from ..comm.group import CommGroup
from ..comm.ops import Kind, Op
from ..comm.rank_sync import RankSync
from ..comm.streams import Streams
from ..comm.world import inherit_world_timeout, name_world
from ..config.settings import Settings
from ..errors import RankMismatchError
from ..gradients.window import Window
from ..log import announce
from ..ops.kernels import kernels_for
from ..patching import Patches
from ..reduction.gather import worth_a_collective
from ..training.adapter import EngineAdapter
from ..zero3.blocks import largest_block
from . import comms_logger

# On a CPU the reducer keeps its buffers, and DeepSpeed's default bucket would make them as large as most models.
_LARGEST_CPU_BUCKET = 1 << 24


def make_context(
    adapter: EngineAdapter, group_of: Callable[[torch.Tensor], CommGroup], settings: Settings
) -> CommContext:
    engine, params = adapter.engine, list(adapter.module.parameters())
    groups = list(dict.fromkeys([adapter.data_parallel_group(), *map(group_of, params)]))
    every_group = list(filter(None, [*groups, adapter.model_parallel_group()]))
    others = [engine.data_parallel_group, *(engine.expert_parallel_group or {}).values()]
    inherit_world_timeout([*(group.group for group in every_group), *others])
    comms_logger.connect()
    name_world(torch.device(engine.device))
    wanted = settings.kernels
    if wanted is None and any(param.dtype == torch.float64 for param in params):
        wanted = "torch"
        announce("using torch operations in place of the native kernels, which do not take float64.")
    device = torch.empty(0, device=engine.device).device
    predivide, zero = engine.gradient_predivide_factor(), engine.config.get("zero_optimization")
    widest = max(groups, key=lambda group: group.size)
    bucket_size = merged_size(int(engine.zero_reduce_bucket_size()), adapter.module, widest, device, with_frozen=False)
    return CommContext(
        group=widest,
        engine_number=RankSync.of(widest).add_engine(every_group),
        device=device,
        streams=Streams(device),
        kernels_for=functools.cache(functools.partial(kernels_for, wanted=wanted)),
        bucket_size=min(bucket_size, _LARGEST_CPU_BUCKET) if device.type == "cpu" else bucket_size,
        pacing=_pacing_of(adapter),
        predivide=predivide if predivide != 1 and engine.postscale_gradients() and engine.gradient_average else None,
        call_timeout=settings.call_timeout,
        overlaps=not isinstance(zero, dict) or zero.get("overlap_comm") is not False,
    )


def merged_size(least: int, model: torch.nn.Module, group: CommGroup, device: torch.device, with_frozen: bool) -> int:
    """Hugging Face's "auto" is one small matrix. Merging pays up to a block, or until the latency hardly counts."""
    most = 4 * worth_a_collective(group.size, device)
    return least if least >= most else max(least, min(largest_block(model, with_frozen), most))


def _pacing_of(adapter: EngineAdapter) -> Pacing:
    """Any model might run collectives in backward, and on stage 0 waiting for its end costs no memory."""
    is_gathered = any(not getattr(param, "ds_persist", True) for param in adapter.module.parameters())
    if is_gathered or communicating_modules(adapter.module):
        return Pacing.PACED
    return Pacing.FREE if adapter.zero_stage else Pacing.FREE_IF_QUIET


def communicating_modules(model: torch.nn.Module) -> list[torch.nn.Module]:
    """Those whose backward runs collectives among data-parallel ranks. See Note [Rounds]."""
    return [module for module in model.modules() if isinstance(module, MoE | torch.nn.SyncBatchNorm)]


def pace_at_communicating_modules(model: torch.nn.Module, window: Callable[[], Window], patches: Patches) -> None:
    modules = communicating_modules(model)
    numel = sum(param.numel() for param in model.parameters() if param.requires_grad) // max(len(modules), 1)

    def watch_output(module: torch.nn.Module, inputs: Any, output: Any) -> None:
        if (first := tree_leaves(output)[0]).requires_grad:
            first.register_hook(lambda grad: window().pace(numel))

    for module in modules:
        patches.add_hook(module.register_forward_hook(watch_output))


def check_ranks_start_alike(adapter: EngineAdapter, window: Window, settings: Settings) -> None:
    rank_sync, monitor = window.comm.rank_sync, settings.monitor
    facts = [
        f"ZeRO stage {adapter.zero_stage}",
        f"a bucket size of {window.comm.bucket_size}",
        f"{adapter.accumulation_steps()} accumulation steps",
        f"sync {settings.sync}, on_nonfinite {settings.on_nonfinite}, optimizer_layout {settings.optimizer_layout}",
        f"a record every {monitor.every} updates, of {monitor.samples or 0} samples" if monitor else "no monitor",
        f"{len(window.layouts)} parameters to train",
        *(f"{each.name} of shape {tuple(each.shape)}, sent as {each.comm_dtype}" for each in window.layouts),
    ]
    rank_sync.check(Op(Kind.START))
    try:
        rank_sync.check(Op(Kind.START, *facts))
    except RankMismatchError:
        by_fact = zip(*rank_sync.collect(facts), strict=False)
        differing = next(list(values) for values in by_fact if len(set(values)) > 1)
        told = rank_sync.hosts.describe(differing, lambda ranks, fact: f"{fact} on {ranks}")
        raise RankMismatchError(f"Ranks were given different models or configs: {told}.") from None
