"""What the stages with master weights share, and our subclasses of DeepSpeed's optimizers.

DeepSpeed's wrapper keeps the memory, the loss scale, the swapping and the files. Its step never runs.
"""

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import torch
from deepspeed.checkpoint.constants import BASE_OPTIMIZER_STATE, OPTIMIZER_STATE_DICT

from ...comm.ops import Kind, Op
from ...gradients.window import Window
from ...log import announce
from ...optim import checkpoint, flat_files
from ...optim.flat_files import FlatFiles
from ...optim.shard_step import Gradients
from ...optim.sharded import ShardedOptimizer
from ...optim.whole import WholeOptimizer
from ...patching import Patches, replaced
from ...reduction.layout import ShardLayout
from ...training.stage import Stage
from ...training.update import Updater
from ...zero3.params import full_shape
from ..layout_choice import Choice
from .autocast_scale import AutocastScale

if TYPE_CHECKING:
    from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer as _Stock
else:
    _Stock = object

_STOCK_KEYS = frozenset({BASE_OPTIMIZER_STATE, OPTIMIZER_STATE_DICT})  # the state dict of each wrapper has one


class Links(NamedTuple):
    """What an optimizer needs of training."""

    window: Window
    updater: Updater
    zero_grad: Callable[[bool], None]
    add_layouts: Callable[[list[ShardLayout]], None]


class WrappedStage(Stage):
    """A stage on which one of DeepSpeed's optimizers wraps the program's."""

    optimizer_class: ClassVar[type["ExtendedOptimizer"]]
    sharded: ShardedOptimizer  # None until `adopt_optimizer`
    links: Links
    files: FlatFiles
    autocast_scale: AutocastScale | None = None
    is_in_checkpoint = False

    def adopt_optimizer(
        self, links: Links, choice: Choice, flats: dict[int, list[torch.Tensor]], patches: Patches
    ) -> None:
        """Makes the wrapper an instance of our subclass. DeepSpeed chooses its class in code that we cannot reach.

        `flats` is what it had put into the optimizer's groups.
        """
        wrapper, self.links, self.patches = self.optimizer, links, patches
        self.sharded = ShardedOptimizer(choice.tree, self.masters, links.window.comm, *choice.way, full_shape)
        self.files = FlatFiles(self.sharded, flats)
        patches.set(wrapper, "_stage", self)
        patches.set(wrapper, "__class__", self.optimizer_class)
        for hook in [*getattr(wrapper, "_grad_acc_hooks", ()), *getattr(wrapper, "_leaf_module_hooks", ())]:
            hook.remove()  # as its `destroy` would
        getattr(wrapper, "ipg_buckets", {}).clear()
        if hasattr(wrapper, "unregister_grad_acc_post_hooks"):
            wrapper.unregister_grad_acc_post_hooks()
        if self.sharded.whole and getattr(wrapper, "elastic_checkpoint", False):
            patches.set(wrapper, "elastic_checkpoint", False)  # ours are so anyway
        self.adopt(patches)
        self.sharded.take_over(patches, lambda closure: self.optimizer.step(closure), self.changing_weights)

    def adopt(self, patches: Patches) -> None:
        """Drops what the wrapper has allocated for its own step."""

    def first_layouts(self) -> list[ShardLayout]:
        """Of the parameters that the wrapper has."""
        raise NotImplementedError

    def add_late(self, params: list[torch.Tensor]) -> None:
        """Makes layouts and empty master weights for parameters that the wrapper does not have."""
        raise NotImplementedError

    def has_changed(self) -> bool:
        return self.sharded is not None and bool(self.sharded.untrained())

    def make_layouts(self) -> list[ShardLayout]:
        if self.sharded is None:
            return self.first_layouts()
        return self.train_also(self.sharded.untrained())

    @torch.inference_mode(False)
    def train_also(self, params: list[torch.Tensor]) -> list[ShardLayout]:
        """It needs no other rank, but all must do the same before their next exchange. Returns the new layouts."""
        known = len(self.layouts)
        self.adapter.refresh_names()
        self.add_late(params)
        self.masters.take_over(parts := [self.masters.parts[param] for param in params])
        self.sharded.look()
        self.links.window.comm.rank_sync.log(Op(Kind.TRAIN, tuple(part.layout.name for part in parts)))
        return self.layouts[known:]

    def changing_weights(self) -> contextlib.AbstractContextManager[object]:
        return self.links.updater.around_update()

    def step(self, grads: Gradients) -> None:
        self.sharded.step(grads)

    def update_scale(self, has_overflow: bool) -> None:
        self.optimizer.overflow = has_overflow

    def set_norm(self, norm: Any) -> None:
        self.optimizer._global_grad_norm = norm
        super().set_norm(norm)

    def in_checkpoint(self) -> contextlib.AbstractContextManager[object]:
        self.sharded.catch_up()
        return replaced(self, is_in_checkpoint=True)

    def after_load(self) -> None:
        """Stage 3 loads the weights from their masters anyway."""
        if self.masters.are_loaded and (self.adapter.zero_stage < 3 or self.masters.buffers):
            self.sharded.write_weights()
        self.masters.are_loaded = False

    def load_scale(self, state_dict: dict[str, Any]) -> None:
        """Of one rank's file."""


class ExtendedOptimizer(_Stock):
    """Comes before a stock class in the bases, and `torch.optim.Optimizer` after it.

    To the program it is the optimizer that it wraps, whose other attributes and methods it has too.
    """

    _stage: Any

    @property
    def whole(self) -> WholeOptimizer | None:
        return self._stage.sharded.whole

    def __getattr__(self, name: str) -> Any:
        if name == "optimizer":
            raise AttributeError(name)
        return getattr(self.optimizer, name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return copy.copy, (self.optimizer,)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.optimizer.__setstate__(state)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._stage.links.zero_grad(set_to_none)

    def step(self, closure: Any = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._stage.links.updater.update()
        return loss

    def state_dict(self) -> dict[str, Any]:
        stage = self._stage
        if not stage.is_in_checkpoint:
            return self.optimizer.state_dict()
        with stage.files.saving() as record:
            state_dict = super().state_dict() | {flat_files.KEY: record}
        if self.whole is not None:
            parts = stage.masters.parts.values()
            shards = {layout.name: (flat, offset, layout.start, layout.stop) for layout, flat, offset in parts}
            state_dict[checkpoint.KEY] = checkpoint.save(self.whole) | {"shards": shards}
        return state_dict | (stage.autocast_scale.state_dict() if stage.autocast_scale else {})

    def load_state_dict(self, *args: Any, **kwargs: Any) -> None:
        stage, given = self._stage, args[0] if args else kwargs.get("state_dict_list", kwargs.get("state_dict"))
        if isinstance(given, list):  # stage 0 gets one for all ranks, and a universal checkpoint gives none
            given = given[min(torch.distributed.get_rank(self.dp_process_group), len(given) - 1)]
        if given and not stage.is_in_checkpoint and ("param_groups" in given or _STOCK_KEYS.isdisjoint(given)):
            return self.optimizer.load_state_dict(given)
        given, with_state = given or {}, kwargs.get("load_optimizer_states", args[1] if len(args) > 1 else True)
        saved = given.get(checkpoint.KEY) if with_state and self.whole else None
        if with_state and self.whole:
            self.become_flat() if saved is None else checkpoint.check(self.whole, saved)
        with stage.files.loading(given.get(flat_files.KEY), with_state):
            super().load_state_dict(*args, **kwargs)
        stage.masters.are_loaded = True
        if saved is not None:
            stage.sharded.load_whole_state(saved)
        if with_state:
            stage.load_scale(given)

    def train_also(self, names: Iterable[str]) -> None:
        """Those of a checkpoint's trained parameters that this optimizer holds too, but as frozen ones."""
        stage = self._stage
        untrained = {stage.adapter.param_names.get(param): param for param in stage.sharded.without_masters}
        if params := [untrained[name] for name in names if name in untrained]:
            stage.links.add_layouts(stage.train_also(params))

    def fits(self, state_dict: dict[str, Any]) -> bool:
        return self._stage.files.fits(state_dict.get(flat_files.KEY))

    def load_by_parameter(self, states: Any, inner: dict[str, Any], record: Any, options: Any) -> None:
        """From a checkpoint that was cut otherwise. `inner` is its optimizer's state dict, without the flat tensors."""
        self.become_flat()
        self._stage.files.load(states, inner, record, options)

    def load_uncut(self, inner: dict[str, Any], record: Any) -> None:
        """`inner` is the optimizer's state dict from a file that is cut alike."""
        self.become_flat()
        with self._stage.files.loading(record, with_state=True):
            for flat, group in getattr(self, "sub_group_to_group_id", {}).items():  # stage 3 leaves its groups empty
                self.optimizer.param_groups[group]["params"].append(self._stage.masters.flats[flat])
            self.optimizer.load_state_dict(inner)

    def become_flat(self) -> None:
        if self.whole is not None:
            announce(
                f"the checkpoint holds {self.whole.tree.name}'s state for flat slices, so training goes on with "
                "flat slices. To go on with whole parameters and a new state, pass load_optimizer_states=False."
            )
            self._stage.sharded.become_flat()

    @contextlib.contextmanager
    def _stock_view(self) -> Iterator[None]:
        """A block in which the inner optimizer is as DeepSpeed's code expects it."""
        with self._stage.files.shown():
            yield
