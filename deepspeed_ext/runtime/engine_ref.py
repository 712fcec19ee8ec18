"""Decides whether a model keeps its engine alive."""

import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from deepspeed.runtime.engine import DeepSpeedEngine

from ..gradients.outputs import leaves_of


class EngineRef:
    """A reference from a model's hooks, and from its graphs, to the engine.

    Once the program has called the engine it evidently holds it, and `del engine` should end it, so this turns weak.
    """

    def __init__(self, engine: DeepSpeedEngine) -> None:
        self._engine = weakref.ref(engine)
        self._holders = {"until the first call": engine}

    def weaken(self) -> None:
        self._holders.pop("until the first call", None)

    def hold_for_good(self) -> None:
        self._holders["for good"] = self._engine()

    def break_cycles(self) -> None:
        """Weakens DeepSpeed's own references to the engine, some of which exist only in closures that it has made."""
        engine: Any = self._engine()
        functions = [value for value in vars(engine).values() if isinstance(value, types.FunctionType)]
        for cell in (cell for function in functions for cell in function.__closure__ or ()):
            if cell.cell_contents is engine:
                cell.cell_contents = weakref.proxy(engine)
        if getattr(checker := getattr(engine.optimizer, "overflow_checker", None), "deepspeed", None) is engine:
            checker.deepspeed = weakref.proxy(engine)  # type: ignore[union-attr]

    def calling(self, method: str) -> Callable[..., Any]:
        """The engine's method, which does nothing once the engine is gone."""

        def call(*args: Any) -> Any:
            return None if (engine := self._engine()) is None else getattr(engine, method)(*args)

        return call

    def weaken_graph(self, outputs: Any) -> None:
        """Weakens DeepSpeed's hooks on the outputs, which would keep the engine as long as the last loss."""
        for leaf in leaves_of(outputs):
            for hooks in getattr(leaf, "_backward_hook_managers", ()) if isinstance(leaf, torch.Tensor) else ():
                if getattr(hooks.preprocess_per_tensor_fn, "__self__", None) is self._engine():
                    hooks.preprocess_once_fn = self.calling("_backward_prologue")
                    hooks.preprocess_per_tensor_fn = self.calling("_backward_prologue_per_tensor")
