"""Enters our collectives in DeepSpeed's `comms_logger`, which sees only those that go through `deepspeed.comm`."""

import functools
import time
from collections.abc import Callable
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.comm.comm import comms_logger

from ..comm.group import CommGroup, Message
from ..patching import Patches, replaced

# The logger multiplies a reduce-scatter's size by the number of ranks, though DeepSpeed gives it the whole size too.
# It exits on a name that it does not know, and older releases do not know "all_to_all".
_BANDWIDTH_AS = dict.fromkeys(["reduce_scatter_tensor", "reduce_scatter", "all_to_all"], "all_to_all_single")


class _CommsLog:
    def is_on(self) -> bool:
        return bool(comms_logger.enabled)

    def wants(self, message: Message) -> bool:
        return bool(comms_logger.prof_all or message.op in comms_logger.prof_ops)

    def run(self, message: Message, caller: str, collective: Callable[[], None]) -> None:
        get_accelerator().synchronize()
        start = time.perf_counter()
        collective()
        get_accelerator().synchronize()
        milliseconds = 1000 * (time.perf_counter() - start)
        name = f"{message.op} | [Caller Func: {caller}]" if comms_logger.debug else message.op
        comms_logger.append(_BANDWIDTH_AS.get(message.op, message.op), name, milliseconds, message.size)


_LOG = _CommsLog()


@functools.cache
def connect() -> None:
    """For good, as the logger and its records outlive an engine. The program may switch it on at any time."""
    CommGroup.log = _LOG
    Patches().set(comms_logger, "log_all", functools.partial(_summarize, comms_logger.log_all))


def _summarize(
    log_all: Callable[..., Any], print_log: bool = True, show_straggler: bool = False, return_dict: bool = False
) -> Any:
    """The search for stragglers runs a collective for each record, so it gets those that all ranks have alike."""
    if not show_straggler:
        return log_all(print_log, False, return_dict)
    records = comms_logger.comms_dict
    own = {(name, size, record[0]) for name, by_size in records.items() for size, record in by_size.items()}
    everyones: list[Any] = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(everyones, own)
    shared = own.intersection(*everyones)
    results = []
    for keys, are_shared in ((own - shared, False), (shared, True)):
        chosen: dict[str, dict[int, Any]] = {}
        for name, size, _ in sorted(keys):
            chosen.setdefault(name, {})[size] = records[name][size]
        with replaced(comms_logger, comms_dict=chosen, enabled=False):
            results.append(log_all(print_log and (are_shared or bool(keys)), are_shared, return_dict))
    rest, result = results
    for name, by_size in rest["summary"].items() if return_dict else ():
        result["summary"].setdefault(name, {}).update(by_size)
    return result
