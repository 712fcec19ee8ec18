"""Decides whether a model keeps its engine alive."""

import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from deepspeed.runtime.engine import DeepSpeedEngine

from ..gradients.outputs import leaves_of


class Tether:
    """The way from a model's hooks, and from its graphs, to the engine.

    Once the program has called the engine it evidently holds it, and `del engine` should end it, so the tether lets go.
    """

    def __init__(self, engine: DeepSpeedEngine) -> None:
        self._engine = weakref.ref(engine)
        self._holders = {"until the first call": engine}

    def let_go(self) -> None:
        self._holders.pop("until the first call", None)

    def hold_for_good(self) -> None:
        self._holders["for good"] = self._engine()

    def break_cycles(self) -> None:
        """Or the engine would last until the garbage collector comes by, or as long as its optimizer."""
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

    def loosen_graph(self, outputs: Any) -> None:
        """DeepSpeed's hooks on the outputs would keep the engine for as long as the program keeps its last loss."""
        for leaf in leaves_of(outputs):
            for hooks in getattr(leaf, "_backward_hook_managers", ()) if isinstance(leaf, torch.Tensor) else ():
                if getattr(hooks.preprocess_per_tensor_fn, "__self__", None) is self._engine():
                    hooks.preprocess_once_fn = self.calling("_backward_prologue")
                    hooks.preprocess_per_tensor_fn = self.calling("_backward_prologue_per_tensor")
