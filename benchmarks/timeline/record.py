"""Trains on the simulated device as one rank of many, in a process of its own, and returns what happened."""

import contextlib
import dataclasses
import functools
import gc
import itertools
import logging
import os
import warnings
from collections.abc import Callable
from typing import Any

import deepspeed
import simulated
import torch
import torch.distributed as dist

import deepspeed_ext
from deepspeed_ext.comm.hosts import Hosts
from deepspeed_ext.ops.kernels import kernels_for
from deepspeed_ext.optim import sweep
from deepspeed_ext.reduction import gather

from . import llama

WARM_UPDATES, RECORDED_UPDATES = 3, 3
# These wait for the store's answer.
_STORE_CALLS = "get add check wait compare_set multi_get delete_key num_keys".split()


@dataclasses.dataclass(frozen=True)
class Case:
    engine: str  # "ours", "stock", or "plain" for the model's forward and backward alone
    stage: int = 0
    offload: bool = False
    gpus: int = 1
    micro_steps: int = 1
    rank: int = 0


@dataclasses.dataclass
class Record:
    """Entries of the kind "phase" begin each "forward", "backward" and "step", and "end" closes each update."""

    entries: list[simulated.Entry]
    start_bytes: int
    faults: list[str]

    def host_seconds(self) -> float:
        """Of the fastest update."""
        ends = [0, *(entry.host_ns for entry in self.entries if entry.name == "end")]
        return 1e-9 * min(end - start for start, end in itertools.pairwise(ends))


def prepare() -> None:
    """All that the cases' processes can inherit."""
    native = simulated.install()
    native.fill_new_memory_with(0)  # what absent peers do not send must stay finite
    warnings.simplefilter("ignore")
    for name in ("DeepSpeed", "deepspeed_ext"):
        logging.getLogger(name).setLevel(logging.ERROR)
    torch.set_num_threads(1)
    kernels_for(torch.device(simulated.DEVICE, 0), "native")
    # "fake" is torch's name for a group whose peers do not exist. Here they send what this rank does.
    dist.Backend.register_backend("fake", lambda store, *rest: native.make_backend(None, *rest), devices=["sim"])
    gather.ELEMENTS_PER_HOP //= llama.SHRINK**2
    sweep._LARGEST_BATCH //= llama.SHRINK**2
    _watch_hosts()
    gc.freeze()


def record(case: Case) -> Record:
    os.environ.update(RANK=str(case.rank), LOCAL_RANK="0", WORLD_SIZE=str(case.gpus))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    dist.init_process_group("fake", rank=case.rank, world_size=case.gpus, store=dist.HashStore())
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
        update = _trainer(case)
    for _ in range(WARM_UPDATES):
        update()
    torch.accelerator.synchronize()
    gc.collect()
    gc.disable()  # a collection would be charged to whichever update it fell in
    start_bytes = torch.accelerator.memory_allocated()
    with simulated.recording() as entries:
        for _ in range(RECORDED_UPDATES):
            update()
    return Record(entries, start_bytes, simulated.take_faults())


def _trainer(case: Case) -> Callable[[], None]:
    model: Any = llama.build(case.gpus).to(simulated.DEVICE)
    tokens = torch.randint(llama.VOCABULARY, (1, llama.TOKENS)).to(simulated.DEVICE)
    backward, step = torch.Tensor.backward, model.zero_grad
    if case.engine != "plain":
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_accumulation_steps": case.micro_steps,
            "gradient_clipping": 1.0,
            "bf16": {"enabled": True},
            "zero_force_ds_cpu_optimizer": False,
            "zero_optimization": llama.zero_config(case.stage, case.offload),
            "deepspeed_ext": {"kernels": "native"},
        }
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
        package = deepspeed_ext if case.engine == "ours" else deepspeed
        model = package.initialize(model=model, optimizer=optimizer, config=config)[0]
        backward, step = model.backward, model.step

    def update() -> None:
        for _ in range(case.micro_steps):
            simulated.mark("phase", "forward")
            loss = model(input_ids=tokens, labels=tokens).loss
            simulated.mark("phase", "backward")
            backward(loss)
            simulated.mark("phase", "step")
            step()
        simulated.mark("phase", "end")
        assert case.engine == "plain" or model.was_step_applied()

    return update


class _HostMessage:
    def __init__(self, is_awaited: bool) -> None:
        self._is_awaited = is_awaited

    def wait(self, *_: object) -> bool:
        if self._is_awaited:
            simulated.mark("host receive")
        return True


def _watch_hosts() -> None:
    """Marks each send and receive of CPU tensors, and each call that waits for the rendezvous store."""

    def between_hosts(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(group: dist.ProcessGroup, tensors: list[torch.Tensor], *args: Any) -> Any:
            if not tensors[0].is_cpu:
                return method(group, tensors, *args)
            if method.__name__ == "send":
                simulated.mark("host send")
            return _HostMessage(is_awaited=method.__name__ == "recv")

        return call

    def store_call(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(*args: Any) -> Any:
            simulated.mark("store call", method.__name__)
            return method(*args)

        return call

    for name in ("send", "recv"):
        setattr(dist.ProcessGroup, name, between_hosts(getattr(dist.ProcessGroup, name)))
    Hosts.all_gather = lambda hosts, own: [own] * hosts.size  # at the start only
    for name in _STORE_CALLS:
        setattr(dist.Store, name, store_call(getattr(dist.Store, name)))
