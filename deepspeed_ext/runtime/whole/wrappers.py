"""Our optimizer subclasses, for the whole layout.

Note [Flat view]: DeepSpeed's code expects flat partitions in the optimizer's groups. While it runs it gets a
`_FlatView` in the optimizer's place, so its step, checkpoints and offloading treat the weights as they always do.
"""

import contextlib
import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ...comm.context import CommContext
from ...errors import DeepSpeedExtError
from ...log import announce
from ...optim import checkpoint
from ...optim.checkpoint import KEY
from ...optim.whole import WholeOptimizer
from ...patching import Patches
from ...reduction.layout import ShardLayout
from ..stages.base import OptimizerMixin
from ..stages.bf16 import Bf16Optimizer
from ..stages.nvme import NvmeOptimizer
from ..stages.stage0 import FusedStage0Optimizer
from ..stages.stage1_2 import Stage1And2Optimizer
from ..stages.stage3 import Stage3Optimizer
from .choice import Choice

Place = tuple[int, int]  # the number of a flat partition, and an offset in it

# A round of this size already dwarfs its overheads, and DeepSpeed's default bucket would take 4 GB.
_LARGEST_BUCKET = 1 << 25


class _FlatView:
    def __init__(self, param_groups: list[dict[str, Any]], step: Callable[[], None]) -> None:
        self.param_groups, self.step = param_groups, step
        self.state: dict[Any, Any] = defaultdict(dict)

    def state_dict(self) -> dict[str, Any]:
        """One that a flat optimizer and ds_to_universal fail on. With an empty one they would go on without a word."""
        return {"state": {0: {}}, "param_groups": []}

    def load_state_dict(self, state_dict: Any) -> None:
        """The state is under `KEY`."""


@dataclasses.dataclass
class _Update:
    """One call of DeepSpeed's step."""

    grads: list[torch.Tensor] | None  # flat, like the weights; None to take the weights' `.grad`
    grad_factor: torch.Tensor | None = None
    is_done: bool = False
    failure: DeepSpeedExtError | None = None


class WholeWrapper(OptimizerMixin):
    """It comes before the flat subclass in the bases, and turns back into that for a flat checkpoint."""

    optimizer: Any
    whole: WholeOptimizer
    frozen: set[torch.Tensor] | None = None  # in the update under way; None leaves it to `requires_grad`
    _layout_patches: Patches  # undoing them makes the wrapper flat again

    def begin(self, choice: Choice, layouts: Sequence[ShardLayout], context: CommContext) -> None:
        self.places = {part.layout: (part.flat, part.offset) for part in self._stage.masters.parts.values()}
        self._layout_of = {layout.param: layout for layout in self.places}
        self._flat_params = [group["params"] for group in self.optimizer.param_groups]
        for group, params in choice.params:
            group["params"] = params
        device, bucket = self.flat_weights()[0].device, min(context.bucket_size, _LARGEST_BUCKET)
        whole = WholeOptimizer(choice.tree, list(self.places), context.rank_sync, device, bucket, choice.in_one_call)
        self._layout_patches.set(self, "whole", whole)
        self._layout_patches.set(self, "optimizer", choice.tree.root)  # DeepSpeed builds Adagrad anew

    def flat_weights(self) -> list[torch.Tensor]:
        return list(self._stage.masters.flats)

    def shards(self, flats: Sequence[torch.Tensor]) -> dict[ShardLayout, torch.Tensor]:
        return self._stage.masters.shards(flats)

    def state_dict(self) -> dict[str, Any]:
        with self._without_idle_groups():
            state_dict = super().state_dict()
        shards = {layout.name: (*place, layout.start, layout.stop) for layout, place in self.places.items()}
        return state_dict | {KEY: checkpoint.save(self.whole) | {"shards": shards}}

    def load_state_dict(self, state_dict_list: Any, load_optimizer_states: bool = True, **kwargs: Any) -> None:
        saved = self._own_state_dict(state_dict_list).get(KEY) if load_optimizer_states else None
        if load_optimizer_states and saved is None:
            self._become_flat()
            return self.load_state_dict(state_dict_list, load_optimizer_states=True, **kwargs)
        if saved is not None:
            checkpoint.check(self.whole, saved)
        with self._without_idle_groups():
            super().load_state_dict(state_dict_list, load_optimizer_states=load_optimizer_states, **kwargs)
        if saved is not None:
            checkpoint.load(self.whole, saved)

    def load_flat_state(self, state_dict: dict[str, Any], options: list[dict[str, Any]]) -> None:
        self._become_flat()
        self.load_flat_state(state_dict, options)

    def _own_state_dict(self, given: Any) -> dict[str, Any]:
        """Stage 0 is given one for all ranks, and a universal checkpoint gives none."""
        if given is None or isinstance(given, dict):
            return given or {}
        return dict(given[min(torch.distributed.get_rank(self.dp_process_group), len(given) - 1)])

    def _unclipped_grads(self) -> list[torch.Tensor] | None:
        """Those that DeepSpeed would otherwise copy to fp32 a group at a time. The owners unscale and clip them."""
        return None

    def _update(self, closure: Any) -> Any:
        self._current = update = _Update(self._unclipped_grads())
        try:
            result = super()._update(closure)
        finally:
            del self._current
        if update.failure is not None:
            raise update.failure
        return result

    def _step_once(self) -> None:
        """DeepSpeed steps each group in turn. The owners are balanced over all, so the first call does them all."""
        update = self._current
        weights: list[Any] = self.flat_weights()
        if update.is_done:
            return
        grads, update.grads, update.is_done = update.grads or [flat.grad for flat in weights], None, True
        frozen = {param for param in self._layout_of if not param.requires_grad} if self.frozen is None else self.frozen
        try:
            self.whole.step(self.shards(weights), self.shards(grads), update.grad_factor, frozen)
        except DeepSpeedExtError as error:  # raised once DeepSpeed has brought the model's weights up to date
            update.failure = error

    @contextlib.contextmanager
    def _without_idle_groups(self) -> Iterator[None]:
        """See Note [Flat view]."""
        optimizer = self.optimizer
        if not isinstance(optimizer, _FlatView):
            pairs = enumerate(zip(optimizer.param_groups, self._flat_params, strict=False))
            groups = [group | {"params": list(flat)} for n, (group, flat) in pairs if n not in self._idle_groups]
            self.optimizer = _FlatView(groups, self._step_once)
        try:
            yield
        finally:
            self.optimizer = optimizer

    def _become_flat(self) -> None:
        announce(
            f"the checkpoint holds {self.whole.tree.name}'s state for flat slices, so training goes on with flat "
            "slices. To go on with whole parameters and a new state, pass load_optimizer_states=False."
        )
        self._layout_patches.undo()
        for group, params in zip(self.optimizer.param_groups, self._flat_params, strict=False):
            group["params"] = params


class WholeFusedStage0Optimizer(WholeWrapper, FusedStage0Optimizer):
    """Every rank has all weights, and steps them all."""


class _LinkedWrapper(WholeWrapper):
    """DeepSpeed's `safe_*` functions call methods that it has put on each parameter."""

    def begin(self, choice: Choice, layouts: Sequence[ShardLayout], context: CommContext) -> None:
        super().begin(choice, layouts, context)
        self._link_states()

    def _link_all_hp_params(self) -> None:
        super()._link_all_hp_params()
        self._link_states()

    def _link_states(self) -> None:
        for layout in self.places:
            link = _StateLink(self.whole, layout)
            self._layout_patches.set(layout.param, "get_full_hp_param", link.get)
            self._layout_patches.set(layout.param, "set_full_hp_param", link.set)


class _StateLink:
    def __init__(self, whole: WholeOptimizer, layout: ShardLayout) -> None:
        self._whole, self._layout = whole, layout
        self._stock = {name: vars(layout.param)[name] for name in ("get_full_hp_param", "set_full_hp_param")}

    def get(self, optim_state_key: str | None = None) -> torch.Tensor:
        if optim_state_key is None:
            return self._stock["get_full_hp_param"]()
        return self._whole.full_state(self._layout, optim_state_key).to(self._layout.param.device)

    def set(self, value: torch.Tensor, optim_state_key: str | None = None) -> None:
        if optim_state_key is None:
            return self._stock["set_full_hp_param"](value)
        self._whole.set_full_state(self._layout, optim_state_key, value)


class WholeBf16Optimizer(_LinkedWrapper, Bf16Optimizer):
    pass


class WholeStage1And2Optimizer(_LinkedWrapper, Stage1And2Optimizer):
    def begin(self, choice: Choice, layouts: Sequence[ShardLayout], context: CommContext) -> None:
        super().begin(choice, layouts, context)
        self._layout_patches.set(self, "elastic_checkpoint", False)  # ours are so anyway

    def unscale_and_clip_grads(self, grad_groups_flat: list[torch.Tensor], total_norm: Any) -> None:
        if not self._needs_no_scaling():
            self._current.grad_factor = factor = torch.ones((), device=self.whole.device)
            super().unscale_and_clip_grads([factor], total_norm)

    def offload_states(self, *args: Any, **kwargs: Any) -> None:
        with self._showing_state():
            super().offload_states(*args, **kwargs)

    def reload_states(self, *args: Any, **kwargs: Any) -> None:
        with self._showing_state():
            super().reload_states(*args, **kwargs)

    def _unclipped_grads(self) -> list[torch.Tensor] | None:
        groups = range(len(self.bit16_groups))
        return None if self.cpu_offload else [self.averaged_gradients[group].flat_partition for group in groups]

    def _get_preflattened_grad_partition(self, group_idx: int) -> torch.Tensor:
        """DeepSpeed would copy the real one to fp32."""
        weights = self.single_partition_of_fp32_groups[group_idx]
        return weights.new_zeros(()).expand(weights.shape)

    @contextlib.contextmanager
    def _showing_state(self) -> Iterator[None]:
        states = itertools.chain(*(own.values() for own in self.whole.tree.states(self.whole.own.values()).values()))
        with self._without_idle_groups():
            self.optimizer.state.update({object(): state for state in states if isinstance(state, dict)})
            yield


class WholeStage3Optimizer(WholeWrapper, Stage3Optimizer):
    def unscale_and_clip_grads(self, sub_group_id: int, total_norm: Any) -> None:
        if not self._needs_no_scaling():
            self._current.grad_factor = torch.as_tensor(1.0 / self._combined_grad_scale(total_norm))

    def get_full_hp_param(self, param: Any, optim_state_key: str | None = None) -> torch.Tensor | None:
        if optim_state_key is None or param not in self._layout_of:
            return super().get_full_hp_param(param, optim_state_key)
        return self.whole.full_state(self._layout_of[param], optim_state_key).to(param.device)

    def set_full_hp_param(self, value: torch.Tensor, param: Any, optim_state_key: str | None = None) -> None:
        if optim_state_key is None or param not in self._layout_of:
            return super().set_full_hp_param(value, param, optim_state_key)
        self.whole.set_full_state(self._layout_of[param], optim_state_key, value)

    def get_local_fp32_param(self, param: Any, optim_state_key: str | None = None) -> torch.Tensor | None:
        if optim_state_key is None or param not in self._layout_of:
            return super().get_local_fp32_param(param, optim_state_key)
        layout = self._layout_of[param]
        state = self.whole.full_state(layout, optim_state_key).flatten().to(param.device)
        chunks = torch.nn.functional.pad(state, (0, -len(state) % layout.group.size)).view(layout.group.size, -1)
        return chunks[layout.group.rank].clone()

    def set_local_hp_param(self, value: torch.Tensor, param: Any, optim_state_key: str | None = None) -> None:
        if optim_state_key is None or param not in self._layout_of:
            return super().set_local_hp_param(value, param, optim_state_key)
        layout = self._layout_of[param]
        numel = self.whole.full_state(layout, optim_state_key).numel()
        chunks = layout.group.stack(value.flatten().to(param.device))
        self.whole.set_full_state(layout, optim_state_key, chunks.flatten()[:numel])

    def _unclipped_grads(self) -> list[torch.Tensor] | None:
        groups = range(len(self.fp16_groups))
        return None if self.offload_optimizer else [self._flat_grad_of(group) for group in groups]

    def _prepare_fp32_grad_for_sub_group(self, sub_group_id: int) -> None:
        self.averaged_gradients[sub_group_id] = None

    def _grad_scale_for_cpu_adam(self, sub_group_id: int, total_norm: Any) -> None:
        """It would go to the optimizer's step as an argument."""


class WholeNvmeOptimizer(WholeStage3Optimizer, NvmeOptimizer):
    """With only the weights on NVMe."""


WHOLE_SUBCLASS_OF: dict[type, type[WholeWrapper]] = {
    FusedStage0Optimizer: WholeFusedStage0Optimizer,
    Bf16Optimizer: WholeBf16Optimizer,
    Stage1And2Optimizer: WholeStage1And2Optimizer,
    Stage3Optimizer: WholeStage3Optimizer,
    NvmeOptimizer: WholeNvmeOptimizer,
}


def take_over(
    wrapper: Any, choice: Choice, layouts: Sequence[ShardLayout], comm: CommContext, patches: Patches
) -> None:
    wrapper._layout_patches = own = Patches()
    patches.on_undo(own.undo)
    own.set(wrapper, "__class__", WHOLE_SUBCLASS_OF[type(wrapper)])
    wrapper.begin(choice, layouts, comm)
