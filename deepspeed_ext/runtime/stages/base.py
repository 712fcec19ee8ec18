"""What all stages share."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from ...gradients.window import Window
from ...patching import Patches, replaced
from ...training import idle_groups
from ...training.stage import Stage
from ...training.update import Updater
from . import frozen

if TYPE_CHECKING:
    from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer as _Stock
else:
    _Stock = object


class WrappedStage(Stage):
    """A stage on which one of DeepSpeed's optimizers wraps the program's."""

    optimizer_class: ClassVar[type["OptimizerMixin"]]

    def adopt_optimizer(
        self,
        window: Window,
        updater: Updater,
        zero_grad: Callable[[], None],
        idle: idle_groups.IdleGroups,
        patches: Patches,
    ) -> None:
        """Makes the wrapper an instance of our subclass. DeepSpeed chooses its class in code that we cannot reach."""
        patches.set(self.optimizer, "__class__", self.optimizer_class)
        links = {"_stage": self, "_window": window, "_updater": updater, "_zero_grad": zero_grad}
        for name, value in {**links, "_idle_groups": idle}.items():
            patches.set(self.optimizer, name, value)
        self.optimizer.adopt(patches)

    def holding_still(self, params: list[torch.Tensor]) -> contextlib.AbstractContextManager[object]:
        if hasattr(self.optimizer, "whole"):  # that layout can leave them out
            return replaced(self.optimizer, frozen=set(params))
        return frozen.held_still(self.optimizer, self.masters, params)


class OptimizerMixin(_Stock):
    """Comes before a stock class in the bases. The gradients are then our window's, and the norm is the updater's."""

    _stage: Any
    _window: Window
    _updater: Updater
    _zero_grad: Callable[[], None]
    _idle_groups: idle_groups.IdleGroups

    def adopt(self, patches: Patches) -> None:
        """Takes DeepSpeed's own gradient hooks off, as its `destroy` would."""
        for hook in [*getattr(self, "_grad_acc_hooks", ()), *getattr(self, "_leaf_module_hooks", ())]:
            hook.remove()
        getattr(self, "ipg_buckets", {}).clear()
        if hasattr(self, "unregister_grad_acc_post_hooks"):
            self.unregister_grad_acc_post_hooks()

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._zero_grad()

    def step(self, closure: Any = None) -> Any:
        if not self._updater.is_updating:  # called by the program, not by engine.step()
            with self._updater.updating() as has_gradients:
                return self.step(closure) if has_gradients else None
        # DeepSpeed raises the loss scale before it unscales, which halves that step's gradients.
        good_steps: list[None] = []
        update_scale = getattr(self, "_update_scale", None)

        def postpone_growth(has_overflow: bool = False) -> None:
            update_scale(True) if has_overflow else good_steps.append(None)  # type: ignore[misc]

        with self._without_idle_groups(), replaced(self, _update_scale=postpone_growth):
            result = self._update(closure)
        if good_steps:
            self._update_scale(False)
        return result

    def _update(self, closure: Any) -> Any:
        return super().step(closure)

    def load_flat_state(self, state_dict: dict[str, Any], options: list[dict[str, Any]]) -> None:
        """Loads the inner optimizer's state. `options` are those of the group of each flat tensor of master weights."""
        with self._showing_masters():
            groups = self.optimizer.state_dict()["param_groups"]
            groups = [own | options[n[0]] | {"params": n} if (n := own["params"]) else own for own in groups]
            self.optimizer.load_state_dict(state_dict | {"param_groups": groups})

    @contextlib.contextmanager
    def _showing_masters(self) -> Iterator[None]:
        """A block in which the inner optimizer's groups hold the master weights, and its state may be replaced."""
        with self._without_idle_groups():
            yield
            self._link_all_hp_params()
            self._relink_hp_params_optimizer_state()

    def _without_idle_groups(self) -> contextlib.AbstractContextManager[None]:
        return idle_groups.hidden(self._idle_groups, self.optimizer)


class WithoutIdleGroups(OptimizerMixin):
    """For the stock classes that keep a flat tensor for each of the optimizer's groups."""

    def state_dict(self) -> Any:
        with self._without_idle_groups():
            return super().state_dict()

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        with self._without_idle_groups():
            return super().load_state_dict(*args, **kwargs)
