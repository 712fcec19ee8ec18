"""The two ways to step each parameter's shard: our kernel, and the optimizer's own `step`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy
import torch

from ..comm.context import CommContext
from ..errors import UnsupportedError
from ..reduction.layout import ShardLayout
from .flat_state import FlatState
from .known import Adam, identify
from .masters import Masters, Part
from .split_step import SplitStep
from .substitutes import Substitutes
from .sweep import Batch, Sweep
from .tree import OptimizerTree


class Gradients(NamedTuple):
    """One update's. The stores are to be multiplied by `factor`. `used` is a bit set, by the layouts' indices."""

    layouts: Sequence[ShardLayout]
    stores: Mapping[ShardLayout, torch.Tensor]
    used: int
    factor: float

    def has(self, part: Part) -> bool:
        return bool(self.used >> part.layout.index & 1)

    def of(self, part: Part) -> torch.Tensor:
        store = self.stores[self.layouts[part.layout.index]]
        if part.layout.replicated:
            return part.within(store)
        return store if len(store) == part.numel else store[: part.numel]


class KernelStep:
    """Unscales, clips, takes over what was written, steps Adam and writes the weights, in one pass."""

    def __init__(self, optimizer: Any, adam: Adam, state: FlatState, sweep: Sweep, comm: CommContext) -> None:
        self._optimizer, self._adam, self._state, self._sweep, self._comm = optimizer, adam, state, sweep, comm
        self._batches: list[Batch] = []
        self._layouts: dict[int, list[ShardLayout]] = {}  # of each batch's gradients

    def plan(self, groups: Mapping[torch.Tensor, int]) -> None:
        self._batches, self._layouts = self._sweep.plan(groups, None), {}

    def step(self, grads: Gradients) -> None:
        state, groups = self._state, self._optimizer.param_groups
        if not all(map(self._adam.can_step, groups)):
            raise UnsupportedError(
                "amsgrad cannot be turned on after initialize. Have it in some group from the start."
            )
        options = list(map(self._adam.options, groups))
        state.begin(grads.used)
        assert state.counts is not None
        bits = numpy.frombuffer(grads.used.to_bytes(len(state.counts) // 8 + 1, "little"), numpy.uint8)
        used = torch.from_numpy(numpy.unpackbits(bits, count=len(state.counts), bitorder="little"))
        steps = state.counts.add_(used) * used

        def work(batch: Batch, masters: list[torch.Tensor], weights: list[torch.Tensor]) -> None:
            if (layouts := self._layouts.get(id(batch))) is None:
                layouts = self._layouts[id(batch)] = [grads.layouts[index] for index in batch.indices.tolist()]
            stores = list(map(grads.stores.get, layouts, batch.params))  # one without a store is skipped
            first, second = map(list, zip(*map(state.moments, batch.flats), strict=True))
            lists = [master.data for master in masters], first, second, stores, weights
            kernels = self._comm.kernels_for(masters[0].device)
            kernels.adam(batch.table, steps[batch.indices], *lists, grads.factor, options[batch.group])

        self._sweep.run(self._batches, work)
        self._adam.note_step()


class OwnStep:
    """Calls the optimizer on views of the masters, a batch at a time.

    A rank that has none of a parameter's elements steps one dummy element, so that all ranks know its entries.
    """

    def __init__(
        self,
        tree: OptimizerTree,
        substitutes: Substitutes,
        state: FlatState,
        sweep: Sweep,
        masters: Masters,
        comm: CommContext,
        in_one_call: bool,
    ) -> None:
        self._tree, self._substitutes, self._state, self._sweep = tree, substitutes, state, sweep
        self._masters, self._comm, self._batches = masters, comm, list[Batch]()
        self._limit = None if in_one_call else sweep.batch_size
        if identify(tree.root) == ("deepspeed", "FusedAdam"):  # it takes one tensor's step count for all
            self._limit = 0

    def plan(self, groups: Mapping[torch.Tensor, int]) -> None:
        masters, known = self._masters, self._substitutes.of
        new = {p: masters.flats[part.flat].new_empty(0) for p, part in masters.parts.items() if p not in known}
        self._substitutes.add({param: empty.detach().requires_grad_() for param, empty in new.items()})
        self._batches = self._sweep.plan(groups, lambda flat: None if flat in self._state.uncut else self._limit)

    def run(self, method: Callable[[], object], grads: Gradients | None) -> None:
        """`method` is the optimizer's `step`, or another that changes its parameters and needs no gradients."""
        with self._substitutes.shown(self._substitutes.of):
            split = SplitStep(self._tree)

            def work(batch: Batch, masters: list[torch.Tensor], weights: list[torch.Tensor]) -> None:
                if parts := [row.part for row in batch.rows if grads is None or grads.has(row.part)]:
                    self._sweep.take_written(batch, masters, weights)
                    call = self._call_uncut if parts[0].flat in self._state.uncut else self._call
                    call(parts, grads, lambda params: split.call(params, method))
                    self._sweep.write(batch, masters, weights)

            try:
                self._sweep.run(self._batches, work)
            finally:
                split.finish()

    def _call(self, parts: list[Part], grads: Gradients | None, call: Callable[[Any], None]) -> None:
        table, lent = self._substitutes.state_of(), {}
        masters = {flat: self._masters.flats[flat].data for flat in {part.flat for part in parts}}
        nothing = masters[parts[0].flat].new_empty(0)
        for part, grad in zip(parts, self._scaled(parts, grads, nothing), strict=True):
            substitute, master = self._substitutes.of[part.layout.param], masters[part.flat]
            if not part.numel:
                substitute.data = master.new_ones(1)
            else:
                substitute.data = master if part.numel == master.numel() else part.of(master)
            if grad is not None:
                grad = grad if substitute.ndim == 1 else grad.view(substitute.shape)
                substitute.grad = grad.to_sparse(1) if isinstance(self._tree.root, torch.optim.SparseAdam) else grad
            lent[substitute] = self._state.lend(part, substitute.shape)
            table[substitute] = dict(lent[substitute]) or _first_state(self._tree.root, substitute)
        try:
            call(lent)
        finally:
            for part, (substitute, before) in zip(parts, lent.items(), strict=True):
                self._state.take_back(part, substitute.shape, before, table.pop(substitute, {}))
                substitute.grad, substitute.data = None, nothing

    def _scaled(self, parts: list[Part], grads: Gradients | None, like: torch.Tensor) -> list[Any]:
        """Copies of the gradients, which the optimizer may change or keep."""
        if grads is None:
            return [None] * len(parts)
        own = [grads.of(part) if part.numel else like.new_ones(1) for part in parts]
        copies = list(like.new_empty(sum(sizes := list(map(len, own)))).split(sizes))
        self._comm.kernels_for(like.device).transfer(own, copies, grads.factor, False, None)
        return copies

    def _call_uncut(self, parts: list[Part], grads: Gradients | None, call: Callable[[Any], None]) -> None:
        """Steps a whole flat tensor, as DeepSpeed does."""
        substitute, master = self._substitutes.of[parts[0].layout.param], self._masters.flats[parts[0].flat]
        table, substitute.data = self._substitutes.state_of(), master.data
        if grads is not None:
            substitute.grad = torch.zeros_like(master.data)
            for part in parts:
                part.of(substitute.grad).copy_(grads.of(part)).mul_(grads.factor)
        table[substitute] = self._state.state[master]
        try:
            call({substitute})
        finally:
            del table[substitute]
            substitute.grad, substitute.data = None, substitute.new_empty(0)


def _first_state(optimizer: Any, param: torch.Tensor) -> dict[str, Any]:
    """Adagrad makes its state in its constructor, where ZeRO-3's parameters were empty."""
    if not isinstance(optimizer, torch.optim.Adagrad):
        return {}
    start, is_fused = optimizer.defaults["initial_accumulator_value"], optimizer.defaults.get("fused")
    step = torch.zeros((), dtype=torch.float32, device=param.device if is_fused else "cpu")
    return {"step": step, "sum": torch.full_like(param.data, start)}
