"""Any other operation: it is run again, and each sample's share is taken back through it by autograd."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ..calls import Call
from ..shares import Dense, Share, expanded, sample_count


class Conditions(NamedTuple):
    """What an operation's result depends on, besides its arguments."""

    device: torch.device
    autocast: torch.dtype | None
    random_state: torch.Tensor | None

    @classmethod
    def now(cls, device: torch.device, may_be_random: bool) -> "Conditions":
        autocast = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
        return cls(device, autocast, _random_state(device) if may_be_random else None)

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            if self.random_state is not None:
                undo.callback(_set_random_state, self.device, _random_state(self.device))
                _set_random_state(self.device, self.random_state)
            if self.autocast is not None:
                undo.enter_context(torch.autocast(self.device.type, self.autocast, cache_enabled=False))
            yield


def pull_back(
    call: Call, conditions: Conditions, output_number: int, operands: list[torch.Tensor], share: Share
) -> list[Share]:
    leaves = {id(operand): operand.detach().requires_grad_() for operand in operands}
    with torch.enable_grad(), conditions.restored():
        copies = {id(tensor): leaves.get(id(tensor), tensor.detach()).clone() for tensor in call.operands()}
        call = call.replace(lambda tensor: copies.get(id(tensor), tensor))  # it may write to any of them
        output = call.outputs(call.run())[output_number]
    size = sample_count(share)
    results = [leaf.new_zeros(size, *leaf.shape) for leaf in leaves.values()]
    for sample in range(size if output.requires_grad else 0):
        grad = expanded(share, sample, sample + 1).view(output.shape).to(output.dtype)
        grads = torch.autograd.grad(output, list(leaves.values()), grad, retain_graph=True, allow_unused=True)
        for result, part in zip(results, grads, strict=True):
            if part is not None:
                result[sample] = part.to_dense()
    return [Dense(result) for result in results]


def _random_state(device: torch.device) -> torch.Tensor:
    return torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)


def _set_random_state(device: torch.device, state: torch.Tensor) -> None:
    if device.type == "cpu":
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)
