"""The whole layout, as one of DeepSpeed's optimizers holds it.

Note [Flat view]: DeepSpeed's code expects flat partitions in the optimizer's groups. While it runs it gets a
`_FlatView` in the optimizer's place, so its step, checkpoints and offloading treat the weights as they always do.
"""

import contextlib
import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Container, Iterator
from typing import Any

import torch

from ...comm.context import CommContext
from ...errors import DeepSpeedExtError
from ...optim import checkpoint
from ...optim.masters import Masters
from ...optim.whole import WholeOptimizer
from ...patching import Patches, replaced
from ...reduction.layout import ShardLayout
from .choice import Choice

# A round of this size already dwarfs its overheads, and DeepSpeed's default bucket would take 4 GB.
_LARGEST_BUCKET = 1 << 25


class _FlatView:
    def __init__(self, param_groups: list[dict[str, Any]], step: Callable[[], None]) -> None:
        self.param_groups, self.step = param_groups, step
        self.state: dict[Any, Any] = defaultdict(dict)

    def state_dict(self) -> dict[str, Any]:
        """Returns one that a flat optimizer and ds_to_universal fail on. An empty one they would take silently."""
        return {"state": {0: {}}, "param_groups": []}

    def load_state_dict(self, state_dict: Any) -> None:
        """Does nothing: the state is under `checkpoint.KEY`."""


@dataclasses.dataclass
class _Update:
    """One call of DeepSpeed's step."""

    grads: list[torch.Tensor] | None  # flat, like the weights; None to take the weights' `.grad`
    grad_factor: torch.Tensor | None = None
    is_done: bool = False
    failure: DeepSpeedExtError | None = None


class WholeLayout:
    """Owns the flat partitions that it has taken out of the optimizer's groups, and the update under way."""

    def __init__(self, wrapper: Any, choice: Choice, masters: Masters, comm: CommContext) -> None:
        self._wrapper, self._masters, self.patches = wrapper, masters, Patches()
        self._flat_params = [group["params"] for group in wrapper.optimizer.param_groups]
        for group, params in choice.params:
            group["params"] = params
        self.layouts = {param: part.layout for param, part in masters.parts.items()}
        sizes = masters.flats[0].device, min(comm.bucket_size, _LARGEST_BUCKET), choice.in_one_call
        self.whole = WholeOptimizer(choice.tree, list(self.layouts.values()), comm.rank_sync, *sizes)
        self.frozen: set[torch.Tensor] | None = None  # in the update under way; None leaves it to `requires_grad`
        self.patches.set(wrapper, "optimizer", choice.tree.root)  # DeepSpeed builds Adagrad anew
        if getattr(wrapper, "elastic_checkpoint", False):
            self.patches.set(wrapper, "elastic_checkpoint", False)  # ours are so anyway
        self.link_states()

    def flat_view(self, idle: Container[int]) -> contextlib.AbstractContextManager[None]:
        """See Note [Flat view]."""
        if isinstance(optimizer := self._wrapper.optimizer, _FlatView):
            return contextlib.nullcontext()
        pairs = enumerate(zip(optimizer.param_groups, self._flat_params, strict=False))
        groups = [group | {"params": list(flat)} for number, (group, flat) in pairs if number not in idle]
        return replaced(self._wrapper, optimizer=_FlatView(groups, self._step_once))

    @contextlib.contextmanager
    def updating(self, grads: list[torch.Tensor] | None) -> Iterator[None]:
        self.update = _Update(grads)
        try:
            yield
        finally:
            failure = vars(self).pop("update").failure
        if failure is not None:
            raise failure

    def state_dict(self) -> dict[str, Any]:
        parts = self._masters.parts.values()
        shards = {layout.name: (flat, offset, layout.start, layout.stop) for layout, flat, offset in parts}
        return {checkpoint.KEY: checkpoint.save(self.whole) | {"shards": shards}}

    def link_states(self) -> None:
        """Below stage 3, DeepSpeed's `safe_*` functions call methods that it has put on each parameter."""
        for param, layout in self.layouts.items():
            if get := vars(param).get("get_full_hp_param"):
                put = vars(param)["set_full_hp_param"]
                self.patches.set(param, "get_full_hp_param", functools.partial(self._get, get, layout))
                self.patches.set(param, "set_full_hp_param", functools.partial(self._set, put, layout))

    def undo(self) -> None:
        self.patches.undo()
        for group, params in zip(self._wrapper.optimizer.param_groups, self._flat_params, strict=False):
            group["params"] = params

    def _get(self, stock: Any, layout: ShardLayout, optim_state_key: str | None = None) -> torch.Tensor:
        key = optim_state_key
        return stock() if key is None else self.whole.full_state(layout, key).to(layout.param.device)

    def _set(self, stock: Any, layout: ShardLayout, value: torch.Tensor, optim_state_key: str | None = None) -> None:
        stock(value) if optim_state_key is None else self.whole.set_full_state(layout, optim_state_key, value)

    def _step_once(self) -> None:
        """Steps all groups at DeepSpeed's call for the first, because the owners are balanced over all."""
        update, masters = self.update, self._masters
        weights: Any = masters.flats
        if update.is_done:
            return
        grads, update.grads, update.is_done = update.grads or [flat.grad for flat in weights], None, True
        frozen = {param for param in self.layouts if not param.requires_grad} if self.frozen is None else self.frozen
        try:
            self.whole.step(masters.shards(weights), masters.shards(grads), update.grad_factor, frozen)
        except DeepSpeedExtError as error:  # raised once DeepSpeed has brought the model's weights up to date
            update.failure = error
