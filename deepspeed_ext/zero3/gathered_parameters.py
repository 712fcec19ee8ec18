"""Leads `GatheredParameters` through our gatherer.

DeepSpeed gathers whichever of the listed parameters this rank lacks, and ranks on different paths lack different ones.
It works through two methods of the first parameter in the list.
"""

import functools
from collections.abc import Callable
from typing import Any

from .._torch import inside_autograd
from ..comm.ops import Kind, Op
from ..comm.rank_sync import RankSync
from ..patching import Patches
from . import disk
from .fetcher import Fetcher
from .params import ZERO_PARAM
from .wants import Need
from .zero_param import ZeroParam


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
    fetcher.gatherer.fetch([ours[param] for param in params if param in ours], Need.PROGRAM)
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
    params = [first.param] if param_list is None else param_list
    is_written = args[1] if len(args) > 1 else kwargs.get("has_been_updated")
    is_in_charge = getattr(first.param, ZERO_PARAM, None) is first  # of several engines on one model
    if is_written and is_in_charge and not fetcher.calls and not inside_autograd():
        rank_sync.check(Op(Kind.WRITE))  # or a rank that is still reading alone would get old and new shards
    for param in params:
        disk.prepare_to_partition(param, bool(is_written))
        stock([param], *args, **kwargs)
    fetcher.gatherer.evict(each for param in params if (each := fetcher.gatherer.of.get(param)) and not each.is_whole)
    if is_written:
        fetcher.gatherer.transport.shelf.publish()
