"""Leads `GatheredParameters` through our gatherer.

DeepSpeed gathers whichever of the listed parameters this rank lacks, and ranks on different paths lack different ones.
It works through two methods of the first parameter in the list.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from .._torch import inside_autograd, references_to
from ..comm.ops import Kind, Op
from ..comm.rank_sync import RankSync
from ..patching import Patches
from . import disk
from .fetcher import Fetcher
from .params import ZERO_PARAM, is_gathered_by_user
from .partitioned_use import PartitionedUse
from .wants import Need
from .weight_on_use import weights_in
from .zero_param import ZeroParam


def redirect(fetcher: Fetcher, rank_sync: RankSync, use: PartitionedUse, patches: Patches) -> None:
    for each in fetcher.gatherer.params:
        param = each.param
        patches.set(param, ZERO_PARAM, each)
        patches.set(param, "all_gather", functools.partial(_all_gather, fetcher, use, each, param.all_gather))
        patches.set(param, "partition", functools.partial(_partition, fetcher, rank_sync, use, each, param.partition))


def _all_gather(
    fetcher: Fetcher,
    use: PartitionedUse,
    first: ZeroParam,
    stock: Callable[..., Any],
    param_list: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    params, ours = [first.param] if param_list is None else param_list, fetcher.gatherer.of
    if args or kwargs.get("async_op"):
        with disk.in_memory(params):
            return stock(params, *args, **kwargs)
    fetcher.gatherer.fetch([ours[param] for param in params if param in ours], Need.PROGRAM)
    use.note_block(params, is_entered=True)
    for weight in weights_in(params):
        weight.uncover()
        weight.references = references_to(weight.param)
    if others := [param for param in params if param not in ours]:
        others[0].all_gather(others)
    return None


def _partition(
    fetcher: Fetcher,
    rank_sync: RankSync,
    use: PartitionedUse,
    first: ZeroParam,
    stock: Callable[..., None],
    param_list: Any = None,
    *args: Any,
    **kwargs: Any,
) -> None:
    params = [first.param] if param_list is None else param_list
    use.note_block([param for param in params if is_gathered_by_user(param)], is_entered=False)
    is_written = args[1] if len(args) > 1 else kwargs.get("has_been_updated")
    is_in_charge = getattr(first.param, ZERO_PARAM, None) is first  # of several engines on one model
    if is_written and is_in_charge and not fetcher.calls and not inside_autograd():
        rank_sync.check(Op(Kind.WRITE))  # or a rank that is still reading alone would get old and new shards
    if is_written and any(param.ds_tensor.is_cpu and not param.is_cpu for param in params):
        torch.accelerator.current_stream().synchronize()  # an upload may still be reading what the host will write
    # A graph from inside the block has saved these as plain parameters, and would find only their placeholders.
    saved = [each for each in weights_in(params) if is_gathered_by_user(each.param) and each.is_active]
    kept = [(fetcher.gatherer.of[w.param], w.param.data) for w in saved if references_to(w.param) > w.references]
    for param in params:
        disk.prepare_to_partition(param, bool(is_written))
        stock([param], *args, **kwargs)
    for needed, whole in kept:
        needed.install(whole)
        fetcher.pin([needed])
    fetcher.gatherer.evict(each for param in params if (each := fetcher.gatherer.of.get(param)) and not each.is_whole)
    if is_written:
        fetcher.gatherer.transport.served.publish()
