"""What our subclasses of DeepSpeed's optimizers share."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import torch

from ...gradients.window import Window
from ...log import announce
from ...optim import checkpoint
from ...optim.whole import WholeOptimizer
from ...patching import Patches, replaced
from ...training import idle_groups
from ...training.stage import Stage
from ...training.update import Updater
from ..whole.layout import WholeLayout
from . import frozen
from .autocast_scale import AutocastScale

if TYPE_CHECKING:
    from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer as _Stock
else:
    _Stock = object


class Links(NamedTuple):
    """What an optimizer needs of training."""

    window: Window
    updater: Updater
    zero_grad: Callable[[], None]
    idle_groups: idle_groups.IdleGroups


class WrappedStage(Stage):
    """A stage on which one of DeepSpeed's optimizers wraps the program's."""

    optimizer_class: ClassVar[type["ExtendedOptimizer"]]

    def adopt_optimizer(self, links: Links, patches: Patches) -> None:
        """Makes the wrapper an instance of our subclass. DeepSpeed chooses its class in code that we cannot reach."""
        for name, value in {"__class__": self.optimizer_class, "_stage": self, "_links": links}.items():
            patches.set(self.optimizer, name, value)
        self.optimizer.adopt(patches)

    def holding_still(self, params: list[torch.Tensor]) -> contextlib.AbstractContextManager[object]:
        if layout := self.optimizer.layout:  # which can leave them out
            return replaced(layout, frozen=set(params))
        return frozen.held_still(self.optimizer, self.masters, params)


class ExtendedOptimizer(_Stock):
    """Comes before a stock class in the bases. The gradients are then our window's, and the norm is the updater's."""

    _stage: Any
    _links: Links
    layout: WholeLayout | None = None  # None is the flat one
    _autocast_scale: AutocastScale | None = None

    @property
    def whole(self) -> WholeOptimizer | None:
        return self.layout.whole if self.layout else None

    def adopt(self, patches: Patches) -> None:
        """Takes DeepSpeed's own gradient hooks off, as its `destroy` would."""
        for hook in [*getattr(self, "_grad_acc_hooks", ()), *getattr(self, "_leaf_module_hooks", ())]:
            hook.remove()
        getattr(self, "ipg_buckets", {}).clear()
        if hasattr(self, "unregister_grad_acc_post_hooks"):
            self.unregister_grad_acc_post_hooks()

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._links.zero_grad()

    def step(self, closure: Any = None) -> Any:
        if not self._links.updater.is_updating:  # called by the program, not by engine.step()
            with self._links.updater.updating() as has_gradients:
                return self.step(closure) if has_gradients else None
        # DeepSpeed raises the loss scale before it unscales, which halves that step's gradients.
        good_steps: list[None] = []
        update_scale: Any = self._autocast_scale or getattr(self, "_update_scale", None)

        def postpone_growth(has_overflow: bool = False) -> None:
            update_scale(True) if has_overflow else good_steps.append(None)

        with (
            self._stock_view(),
            replaced(self, _update_scale=postpone_growth, torch_autocast_gradscaler=None),
            self.layout.updating(self._unclipped_grads()) if self.layout else contextlib.nullcontext(),
        ):
            result = self._update(closure)
        if good_steps:
            update_scale(False)
        return result

    def state_dict(self) -> dict[str, Any]:
        with self._stock_view():
            state_dict = super().state_dict()
        return state_dict | self.layout.state_dict() if self.layout else state_dict

    def load_state_dict(self, *args: Any, **kwargs: Any) -> None:
        saved = None
        if self.layout and kwargs.get("load_optimizer_states", args[1] if len(args) > 1 else True):
            given = args[0] if args else kwargs.get("state_dict_list", kwargs.get("state_dict"))
            if isinstance(given, list):  # stage 0 gets one for all ranks, and a universal checkpoint gives none
                given = given[min(torch.distributed.get_rank(self.dp_process_group), len(given) - 1)]
            saved = (given or {}).get(checkpoint.KEY)
            self._become_flat() if saved is None else checkpoint.check(self.layout.whole, saved)
        with self._stock_view():
            super().load_state_dict(*args, **kwargs)
        if self.layout and saved is not None:
            checkpoint.load(self.layout.whole, saved)

    def load_flat_state(self, state_dict: dict[str, Any], options: list[dict[str, Any]]) -> None:
        """Loads the inner optimizer's state. `options` are those of the group of each flat tensor of master weights."""
        self._become_flat()
        with self._showing_masters():
            groups = self.optimizer.state_dict()["param_groups"]
            groups = [own | options[n[0]] | {"params": n} if (n := own["params"]) else own for own in groups]
            self.optimizer.load_state_dict(state_dict | {"param_groups": groups})

    def _update(self, closure: Any) -> Any:
        return super().step(closure)

    def _unclipped_grads(self) -> list[torch.Tensor] | None:
        """The gradients that DeepSpeed would copy to fp32 a group at a time. Whole parameters' owners do that."""
        return None

    def _link_all_hp_params(self) -> None:
        super()._link_all_hp_params()
        if self.layout:
            self.layout.link_states()

    def _stock_view(self) -> contextlib.AbstractContextManager[None]:
        """A block in which the inner optimizer is as DeepSpeed's code expects it: flat, and with no idle group."""
        idle = self._links.idle_groups
        return self.layout.flat_view(idle) if self.layout else idle_groups.hidden(idle, self.optimizer)

    @contextlib.contextmanager
    def _showing_masters(self) -> Iterator[None]:
        """A block in which the inner optimizer's groups hold the master weights, and its state may be replaced."""
        with self._stock_view():
            yield
            self._link_all_hp_params()
            self._relink_hp_params_optimizer_state()

    def _become_flat(self) -> None:
        if self.layout:
            announce(
                f"the checkpoint holds {self.layout.whole.tree.name}'s state for flat slices, so training goes on with "
                "flat slices. To go on with whole parameters and a new state, pass load_optimizer_states=False."
            )
            self.layout.undo()
