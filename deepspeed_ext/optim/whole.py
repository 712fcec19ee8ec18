"""The user's optimizer, stepped on whole fp32 parameters. Each has one owner, and only the owner keeps its state."""

from collections.abc import Container, Mapping, Sequence
from typing import Any

import torch

from ..comm.ops import Kind, Op, Vote
from ..comm.rank_sync import RankSync
from ..errors import ArgumentError, DeepSpeedExtError
from ..reduction.layout import ShardLayout
from . import exchange
from .exchange import Tensors
from .nested import tensors_in
from .owners import Assignment, assign, assign_to_first_rank, rounds_of
from .split_step import Address, SplitStep, own_random_numbers, places_in
from .step_hooks import run_step_hooks
from .tree import OptimizerTree

_FAILED, _IDLE = 1, 2  # at the end of a step; an idle rank owns no parameter


class WholeOptimizer:
    """Takes the optimizer over: its groups then hold placeholders for this rank's parameters, in their true shapes.

    A placeholder has weights and a gradient only while it is stepped, and reads as NaN otherwise.
    """

    def __init__(
        self,
        tree: OptimizerTree,
        layouts: Sequence[ShardLayout],
        sync: RankSync,
        device: torch.device,
        bucket_numel: int,
        in_one_call: bool,
    ) -> None:
        self.tree, self.device, self._sync = tree, device, sync
        kinds = tree.kinds()
        if in_one_call:
            self._assignments = assign_to_first_rank(layouts)
            self._rounds = [self._assignments]
        else:
            self._assignments = assign(layouts, lambda layout: (kinds[layout.param], layout.param.dtype))
            self._rounds = rounds_of(self._assignments, bucket_numel)
        self.owners = {layout: rank for each in self._assignments for rank, layout in each.owned.items()}
        position = {layout: number for number, layout in enumerate(layouts)}
        sync.check(
            Op(Kind.ASSIGN_OWNERS, hash(tuple((position[layout], rank) for layout, rank in self.owners.items())))
        )
        self.steps, self.seed = 0, torch.initial_seed()
        self.written: dict[Address, int] = {}  # the step that last wrote each shared value on this rank

        self._nan = torch.full((), torch.nan, dtype=torch.float32, device=device)
        placeholders = {layout: self._nan.expand(layout.shape).detach().requires_grad_() for layout in layouts}
        self.own = {layout: placeholders[layout] for layout in layouts if self.owners[layout] == layout.group.rank}
        for layout, placeholder in placeholders.items():
            vars(placeholder).update(tree.tags_of(layout.param))
        self._take_over_state(layouts)
        tree.replace_params({layout.param: placeholder for layout, placeholder in placeholders.items()})
        tree.keep_only(set(self.own.values()))

    def step(
        self, weights: Tensors, grads: Tensors, grad_factor: torch.Tensor | None, frozen: Container[torch.Tensor]
    ) -> None:
        """Takes this rank's shards of all parameters, and updates `weights` in place.

        If the optimizer raises anywhere, the exchange goes on, so that no rank is left waiting; then all raise.
        """
        votes = self._sync.check(
            Op(Kind.STEP_OWNED), Vote.HAS_STEP_HOOKS if self.tree.has_step_hooks() else Vote.NONE
        ).votes
        rounds = [self._assignments] if votes else self._rounds  # a hook runs once, and may use the gradients
        self.steps += 1
        split, failure = SplitStep(self.tree), None
        for number, assignments in enumerate(rounds):
            params = self._fill(assignments, weights, grads, grad_factor, frozen)
            try:
                if params and failure is None:
                    with own_random_numbers(
                        hash((self.seed, self.steps, number, assignments[0].group.rank)), self.device
                    ):
                        split.call(params)
                elif len(rounds) == 1:
                    self._run_hooks_alone()
            except Exception as error:
                failure = error
            self._empty(assignments, weights)
        written = split.finish()
        self.written |= dict.fromkeys(written, self.steps)
        own = _FAILED * (failure is not None) | _IDLE * (not self.own)
        of_any_rank = self._sync.check(Op(Kind.FINISH_OWNED), members=own, most_members=2).members
        if of_any_rank & _FAILED:
            self._raise_on_all_ranks(failure)
        if of_any_rank & _IDLE:
            self._tell_idle_ranks(written)

    def full_state(self, layout: ShardLayout, key: str) -> torch.Tensor:
        """On every rank, on `device`."""
        state, shape, dtype = self._agree_on_state(layout, key)
        whole = torch.empty(shape, dtype=dtype, device=self.device) if state is None else state.to(self.device)
        flat, ranks = whole.detach().reshape(-1), range(layout.group.size)
        copy = torch.empty_like(flat)
        send = [flat if state is not None else flat[:0] for _ in ranks]
        layout.group.all_to_all(send, [copy if rank == self.owners[layout] else copy[:0] for rank in ranks])()
        return copy.view(shape)

    def set_full_state(self, layout: ShardLayout, key: str, value: torch.Tensor) -> None:
        """Only the owner's `value` counts. No rank waits for another."""
        if layout in self.own:
            if (state := self._state(layout, key)) is None:
                raise ArgumentError(_no_state(layout, key))
            state.detach().copy_(value.reshape(state.shape))

    def state_bytes(self) -> int:
        return sum(tensor.nbytes for _, tensor in tensors_in(self.tree.states(self.own.values())))

    def _take_over_state(self, layouts: Sequence[ShardLayout]) -> None:
        """What the constructor has made. From a partitioned parameter it has made nothing of use."""
        states = self.tree.states(layout.param for layout in layouts)
        for layout in layouts:
            for path, state in list(states[layout.param].items()):
                tensors = [tensor for _, tensor in tensors_in(state) if tensor is not layout.param]
                if tensors and (layout not in self.own or not all(tensor.numel() for tensor in tensors)):
                    del states[layout.param][path]
                    continue
                for tensor in (tensor for tensor in tensors if tensor.ndim):
                    tensor.data = tensor.to(self.device, torch.float32 if tensor.is_floating_point() else None)
        self.tree.set_states(states)

    def _fill(
        self,
        assignments: Sequence[Assignment],
        weights: Tensors,
        grads: Tensors,
        factor: torch.Tensor | None,
        frozen: Container[torch.Tensor],
    ) -> set[torch.Tensor]:
        """Returns the placeholders to step. Gradients come first, so that those in 16 bits are gone in time."""
        own_grads = exchange.gather(assignments, grads)
        for layout, grad in own_grads.items():
            own_grads[layout] = grad = grad.to(self.device, torch.float32)
            if factor is not None:
                grad.mul_(factor)
        for layout, whole in exchange.gather(assignments, weights).items():
            self.own[layout].data = whole.to(self.device, torch.float32)
            self.own[layout].grad = None if layout.param in frozen else own_grads[layout]
        return {self.own[layout] for layout in own_grads if layout.param not in frozen}

    def _empty(self, assignments: Sequence[Assignment], weights: Tensors) -> None:
        wholes = {}
        for layout in (each.own for each in assignments if each.own is not None):
            placeholder = self.own[layout]
            placeholder.grad = None
            wholes[layout] = placeholder.data.to(weights[layout]).contiguous()
            placeholder.data = self._nan.expand(layout.shape)
        exchange.scatter(assignments, wholes, weights)

    def _run_hooks_alone(self) -> None:
        """Not every optimizer can step with no parameters."""
        with self.tree.showing_only(()):
            for member in self.tree.members.values():
                run_step_hooks(member)

    def _raise_on_all_ranks(self, failure: Exception | None) -> None:
        own = failure and f"on rank {torch.distributed.get_rank()} with {type(failure).__name__}: {failure}"
        first = next(filter(None, self._sync.collect(own)))
        raise DeepSpeedExtError(
            f"{self.tree.name}.step() failed {first}\nSome parameters have been updated and others have not."
        ) from failure

    def _tell_idle_ranks(self, written: Mapping[Address, Any]) -> None:
        """So that a program reads Prodigy's step size on any rank, and no scheduler thinks that a step is missing."""
        numbers = [[*address, value] for address, value in written.items() if isinstance(value, int | float)]
        told, places = max(self._sync.collect(numbers), key=len), places_in(self.tree)
        for path, key, value in () if self.own else told:
            places.get(path, {})[key] = value

    def _state(self, layout: ShardLayout, key: str) -> torch.Tensor | None:
        (states,) = self.tree.states([self.own[layout]]).values()
        found = (state.get(key) for state in states.values() if isinstance(state, Mapping))
        return next((value for value in found if isinstance(value, torch.Tensor)), None)

    def _agree_on_state(self, layout: ShardLayout, key: str) -> tuple[torch.Tensor | None, list[int], Any]:
        sync = RankSync.of(layout.group)
        sync.check(Op(Kind.READ_STATE, key, layout.name))
        state = self._state(layout, key) if layout in self.own else None
        told = sync.collect(None if state is None else [state.shape, str(state.dtype).removeprefix("torch.")])
        if (description := told[self.owners[layout]]) is None:
            raise ArgumentError(_no_state(layout, key))
        return state, description[0], getattr(torch, description[1])


def _no_state(layout: ShardLayout, key: str) -> str:
    return f"The optimizer's state of {layout.name} has no tensor named {key!r}. Most have none before the first step."
