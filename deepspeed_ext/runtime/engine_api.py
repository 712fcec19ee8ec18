"""What our engine offers beyond DeepSpeed's."""

import contextlib
from collections.abc import Callable
from typing import Any

from deepspeed.runtime.engine import DeepSpeedEngine
from torch.utils.hooks import RemovableHandle

from ..errors import UnsupportedError
from ..gradients import phase
from ..gradients.access import Gradients
from ..gradients.hooks import GradHook, check_callable
from ..gradients.param_index import Select
from ..gradients.probe import Probe
from ..gradients.reader import GradientReader
from ..per_sample.results import Samples
from .parts import Training
from .probing import probing
from .sampling import sampling, watch_samples


class EngineApi(DeepSpeedEngine):
    _training: Training | None = None  # None while DeepSpeed builds the engine, and on the stock path
    _stock_feature: str | None = None
    require_backward_grad_sync = True

    @property
    def grads(self) -> Gradients:
        """The gradients of the backward passes since the last update."""
        return self._training.grads if self._training else _Unavailable(self)  # type: ignore[return-value]

    def register_grad_hook(self, fn: GradHook, kind: str = "full", select: Select = None) -> RemovableHandle:
        """Call `fn(name, grad)` during backward, with each addition to a gradient. A returned tensor replaces it.

        "local" is this rank's unreduced addition, "shard" its part of the reduced one, and "full" all of that.
        """
        training = self._training_for("register_grad_hook()")
        training.accumulation.require("register_grad_hook()", phase.ADD_HOOK)
        window = training.window
        params = training.param_index.params if select is None else training.param_index.many(select)
        layouts = {window.layout_of[id(param)]: name for name, param in params.items() if id(param) in window.layout_of}
        return window.hooks.add(fn, kind, layouts)

    def register_step_hook(self, fn: Callable[[Any], object]) -> RemovableHandle:
        """Call `fn(engine)` once per update, after the reduction and before clipping."""
        hooks = self._training_for("register_step_hook()").updater.step_hooks
        check_callable(fn)
        handle = RemovableHandle(hooks)
        hooks[handle.id] = fn
        return handle

    def probe(self, select: Select = None, average: bool = True) -> contextlib.AbstractContextManager[Probe]:
        """A block whose forward and backward passes training never notices.

        `probe.grads` has the gradients of `select`, averaged over the data-parallel ranks unless `average` is false.
        """
        return probing(self._training_for("engine.probe()"), select, average)

    def per_sample(
        self, select: Select = None, against: GradientReader | None = None
    ) -> contextlib.AbstractContextManager[Samples]:
        """A block around forward and backward that measures each sample's gradient. Training is unchanged.

        It yields their norms, and their dot products with `against`, which is a probe's `grads`.
        """
        return sampling(self._training_for("engine.per_sample()"), select, against)

    def forward(self, /, *inputs: Any, **kwargs: Any) -> Any:
        if self._training is not None:
            watch_samples(self._training)
        return super().forward(*inputs, **kwargs)

    def destroy(self) -> None:
        if self._training and (recorder := self._training.recorder) and recorder.samples:
            recorder.samples.close()
        super().destroy()

    def _training_for(self, call: str) -> Training:
        if self._training is None:
            raise UnsupportedError(
                f"{call} is not available with {self._stock_feature}, which moves gradients on a path of its own."
            )
        return self._training


class _Unavailable:
    """Raises on use rather than on access, because tools such as `inspect.getmembers` read every property."""

    def __init__(self, engine: EngineApi) -> None:
        self._engine = engine

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._engine._training_for(f"grads.{name}")
