"""Leads `GatheredParameters` through our gatherer.

DeepSpeed gathers whichever of the listed parameters this rank lacks, and ranks on different paths lack different ones.
It works through two methods of the first parameter in the list.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from .._torch import inside_autograd, shares_storage
from ..comm.ops import Kind, Op
from ..comm.rank_sync import RankSync
from ..lazy import end_loans
from ..patching import Patches
from . import disk
from .fetcher import Fetcher
from .params import ZERO_PARAM
from .weight import WHOLE
from .zero_param import ZeroParam, mask_of


def redirect(fetcher: Fetcher, rank_sync: RankSync, patches: Patches) -> None:
    for each in fetcher.gatherer.params:
        param = each.param
        patches.set(param, ZERO_PARAM, each)
        patches.set(param, "all_gather", functools.partial(_all_gather, fetcher, each, param.all_gather))
        patches.set(param, "partition", functools.partial(_partition, fetcher, rank_sync, each, param.partition))


def _all_gather(
    fetcher: Fetcher, first: ZeroParam, stock: Callable[..., Any], param_list: Any = None, *args: Any, **kwargs: Any
) -> Any:
    params, ours = [first.param] if param_list is None else param_list, fetcher.gatherer.of
    if args or kwargs.get("async_op"):
        with disk.in_memory(params):
            return stock(params, *args, **kwargs)
    end_loans()
    listed = [ours[param] for param in params if param in ours]
    fetcher.persistent.keep_writes([each for each in listed if each.is_persistent])  # the block's end drops writes
    fetcher.gatherer.fetch(listed)
    if others := [param for param in params if param not in ours]:
        others[0].all_gather(others)
    return None


def _partition(
    fetcher: Fetcher,
    rank_sync: RankSync,
    first: ZeroParam,
    stock: Callable[..., None],
    param_list: Any = None,
    *args: Any,
    **kwargs: Any,
) -> None:
    params, gatherer = [first.param] if param_list is None else param_list, fetcher.gatherer
    listed = [gatherer.of[param] for param in params if param in gatherer.of]
    is_written = bool(args[1] if len(args) > 1 else kwargs.get("has_been_updated"))
    is_in_charge = getattr(first.param, ZERO_PARAM, None) is first  # of several engines on one model
    if is_written and is_in_charge and not fetcher.calls and not inside_autograd():
        rank_sync.check(Op(Kind.WRITE))  # or a rank that is still reading alone would get old and new shards
    if is_written and any(param.ds_tensor.is_cpu and not param.is_cpu for param in params):
        torch.accelerator.current_stream().synchronize()  # an upload may still be reading what the host will write
    persistent = [each for each in listed if each.is_persistent and each.weight.is_lazy and each.weight.state is WHOLE]
    alike = [(each, each.param.data) for each in persistent if is_written or each.weight.is_unwritten()]
    for param in params:
        disk.prepare_to_partition(param, is_written)
        stock([param], *args, **kwargs)
    gatherer.evict(mask_of(each for each in listed if not each.is_whole))
    if is_written:
        gatherer.transport.served.publish()
    for each, whole in alike:
        each.weight.install(whole, is_copy=not shares_storage(whole, each.partition))
    fetcher.persistent.mark_alike(persistent)
    gatherer.fetch(persistent)
