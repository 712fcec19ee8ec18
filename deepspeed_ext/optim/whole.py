"""The program's optimizer on whole fp32 parameters. Each has one owner, and only the owner keeps its state."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from ..comm.ops import Kind, Op
from ..comm.rank_sync import RankSync
from ..errors import DeepSpeedExtError
from ..reduction.layout import Placement, ShardLayout
from . import exchange
from .exchange import Tensors
from .masters import Masters, Part
from .nested import placed, tensors_in
from .owners import Assignment, assign, assign_to_first_rank, rounds_of
from .shard_step import Gradients
from .split_step import Address, SplitStep, own_random_numbers, places_in
from .state_view import Shard
from .substitutes import Substitutes
from .tree import OptimizerTree

_FAILED, _IDLE = 1, 2  # at the end of a step; an idle rank owns no parameter
# A round of this size already dwarfs its overheads, and DeepSpeed's default bucket would take 4 GB.
_LARGEST_BUCKET = 1 << 25


class WholeOptimizer:
    """Owns the assignment of parameters to ranks, and a substitute for each, in its true shape.

    A substitute has weights and a gradient only while it is stepped, and reads as NaN otherwise.
    """

    def __init__(
        self,
        tree: OptimizerTree,
        substitutes: Substitutes,
        sync: RankSync,
        device: torch.device,
        bucket_numel: int,
        in_one_call: bool,
    ) -> None:
        self.tree, self.device, self._substitutes, self._sync = tree, device, substitutes, sync
        self._bucket_numel, self._in_one_call = min(bucket_numel, _LARGEST_BUCKET), in_one_call
        self._assignments: list[Assignment] = []
        self.owners: dict[ShardLayout, int] = {}
        self.own: dict[ShardLayout, torch.Tensor] = {}
        self.steps, self.seed = 0, torch.initial_seed()
        self.written: dict[Address, int] = {}  # the step that last wrote each shared value on this rank
        self._nan = torch.full((), torch.nan, dtype=torch.float32, device=device)

    def add(self, layouts: Sequence[ShardLayout]) -> None:
        if not layouts:
            return
        with self._substitutes.shown({layout.param: layout.param for layout in layouts}):  # for their real state
            kinds = self.tree.kinds()
        if self._in_one_call:
            new = assign_to_first_rank(layouts)
        else:
            new = assign(layouts, lambda layout: (kinds.get(layout.param), layout.param.dtype))
        self._assignments += new
        owners = {layout: rank for each in new for rank, layout in each.owned.items()}
        self._sync.log(Op(Kind.ASSIGN_OWNERS, hash(tuple((each.index, rank) for each, rank in owners.items()))))
        self.owners |= owners
        substitutes = {layout: self._nan.expand(layout.shape).detach().requires_grad_() for layout in layouts}
        self.own |= {layout: substitutes[layout] for layout in layouts if owners[layout] == layout.group.rank}
        self._substitutes.add({layout.param: substitute for layout, substitute in substitutes.items()})
        with self.shown():
            self._take_over_tables(substitutes)

    def shown(self) -> contextlib.AbstractContextManager[None]:
        """A block in which the optimizer has this rank's substitutes."""
        return self._substitutes.shown({layout.param: substitute for layout, substitute in self.own.items()})

    def run(self, method: Callable[[], object], masters: Masters, grads: Gradients | None) -> None:
        """Calls `step`, or another method that needs no gradients, and updates the masters in place.

        If the optimizer raises anywhere, the exchange goes on, so that no rank is left waiting; then all raise.
        """
        stepped = {part.layout: part for part in masters.parts.values() if grads is None or grads.has(part)}
        weights = masters.shards()
        shards = {} if grads is None else {layout: grads.of(part) for layout, part in stepped.items()}
        rounds = [self._assignments] if self._in_one_call else rounds_of(self._assignments, self._bucket_numel)
        self.steps += grads is not None
        with self.shown():
            split, failure = SplitStep(self.tree), None
            for number, planned in enumerate(rounds):
                assignments = _only(planned, stepped)
                params = self._fill(assignments, weights, shards, grads.factor if grads else None)
                try:
                    if params and failure is None:
                        seed = hash((self.seed, self.steps, number, planned[0].group.rank))
                        with own_random_numbers(seed, self.device):
                            split.call(params, method)
                except Exception as error:
                    failure = error
                self._empty(assignments, weights)
            written = split.finish()
            self.written |= dict.fromkeys(written, self.steps)
            is_idle = stepped.keys().isdisjoint(self.own)
            own = _FAILED * (failure is not None) | _IDLE * is_idle
            of_any_rank = self._sync.check(Op(Kind.FINISH_OWNED), members=own, most_members=2).members
            if of_any_rank & _FAILED:
                self._raise_on_all_ranks(failure)
            if of_any_rank & _IDLE:
                self._tell_idle_ranks(written, is_idle)

    # For the program: see `state_view.States`

    def holder(self, part: Part) -> int:
        return self.owners[part.layout]

    def describe(self, part: Part, path: str) -> dict[str, Any]:
        return {
            key: Shard(value.shape, value.dtype) if type(value) is torch.Tensor and value.ndim else value
            for key, value in self._entries(part, path).items()
        }

    def layout_of(self, part: Part, shape: torch.Size) -> ShardLayout:
        """All of it lies on the owner."""
        layout, size = part.layout, max(shape.numel(), 1)
        placement = Placement(0, self.owners[layout] * size, size)
        return ShardLayout(layout.param, shape, layout.group, layout.comm_dtype, placement)

    @contextlib.contextmanager
    def shard(self, part: Part, path: str, key: str, write: bool, dtype: torch.dtype) -> Iterator[torch.Tensor]:
        if part.layout not in self.own:
            yield self._nan.new_empty(0, dtype=dtype)
            return
        tensor = self._entries(part, path)[key].detach()
        yield (flat := tensor.reshape(-1))
        if write and not tensor.is_contiguous():
            tensor.copy_(flat.view(tensor.shape))

    def check(self, part: Part, key: str, value: Any) -> None:
        """Any value will do."""

    def put(self, part: Part, path: str, key: str, value: Any, group: dict[str, Any]) -> None:
        if part.layout in self.own:
            if isinstance(value, torch.Tensor) and value.is_floating_point() and value.ndim:
                value = value.float()
            entries = self._substitutes.state_of(path).setdefault(self.own[part.layout], {})
            entries[key] = placed(key, value, self.device, group)

    def remove(self, part: Part, path: str, keys: Iterable[str]) -> None:
        for key in keys:
            self._entries(part, path).pop(key, None)

    def tensors(self) -> Iterator[Any]:
        with self.shown():
            return iter(list(self.tree.states(self.own.values()).values()))

    def _entries(self, part: Part, path: str) -> dict[str, Any]:
        return self._substitutes.state_of(path).get(self.own.get(part.layout), {})

    def _take_over_tables(self, substitutes: Mapping[ShardLayout, torch.Tensor]) -> None:
        """What the constructor has made beside `state`. From a partitioned parameter it has made nothing of use."""
        states = self.tree.states(substitutes.values())
        for layout, substitute in substitutes.items():
            for path, state in list(states[substitute].items()):
                tensors = [tensor for _, tensor in tensors_in(state) if tensor is not substitute]
                if tensors and (layout not in self.own or not all(tensor.numel() for tensor in tensors)):
                    del states[substitute][path]
                    continue
                for tensor in (tensor for tensor in tensors if tensor.ndim):
                    tensor.data = tensor.to(self.device, torch.float32 if tensor.is_floating_point() else None)
        self.tree.set_states(states)

    def _fill(
        self, assignments: Sequence[Assignment], weights: Tensors, grads: Tensors, factor: float | None
    ) -> set[torch.Tensor]:
        """Returns the substitutes to step. Gradients come first, so that those in 16 bits are gone in time."""
        own_grads = {} if factor is None else exchange.gather(assignments, grads)
        for layout, grad in own_grads.items():
            own_grads[layout] = grad = grad.to(self.device, torch.float32)
            if factor not in (1, None):
                grad.mul_(factor)
        wholes = exchange.gather(assignments, weights)
        for layout, whole in wholes.items():
            self.own[layout].data = whole.to(self.device, torch.float32)
            self.own[layout].grad = own_grads.get(layout)
        return {self.own[layout] for layout in wholes}

    def _empty(self, assignments: Sequence[Assignment], weights: Tensors) -> None:
        wholes = {}
        for layout in (each.own for each in assignments if each.own is not None):
            substitute = self.own[layout]
            substitute.grad = None
            wholes[layout] = substitute.data.to(weights[layout]).contiguous()
            substitute.data = self._nan.expand(layout.shape)
        exchange.scatter(assignments, wholes, weights)

    def _raise_on_all_ranks(self, failure: Exception | None) -> None:
        own = failure and f"on rank {torch.distributed.get_rank()} with {type(failure).__name__}: {failure}"
        first = next(filter(None, self._sync.collect(own)))
        raise DeepSpeedExtError(
            f"{self.tree.name}.step() failed {first}\nSome parameters have been updated and others have not."
        ) from failure

    def _tell_idle_ranks(self, written: Mapping[Address, Any], is_idle: bool) -> None:
        """So that a program reads Prodigy's step size on any rank."""
        numbers = [[*address, value] for address, value in written.items() if isinstance(value, int | float)]
        told, places = max(self._sync.collect(numbers), key=len), places_in(self.tree)
        for path, key, value in told if is_idle else ():
            places.get(path, {})[key] = value


def _only(assignments: Sequence[Assignment], layouts: Mapping[ShardLayout, Any]) -> list[Assignment]:
    left = ({rank: layout for rank, layout in each.owned.items() if layout in layouts} for each in assignments)
    return [Assignment(each.group, owned) for each, owned in zip(assignments, left, strict=True) if owned]
