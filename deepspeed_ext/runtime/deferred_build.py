"""Builds DeepSpeed's Adams without compiling their ops, which our kernel leaves unused."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from deepspeed.ops.adam import cpu_adam, fused_adam

from ..patching import replaced


class _DeferredOp:
    """Stands for an op's builder and for its module. It builds that at the first call which needs it."""

    def __init__(self, builder: Callable[[], Any]) -> None:
        self._builder, self._created = builder, list[Any]()

    def load(self) -> "_DeferredOp":
        return self

    def create_adam(self, *args: Any) -> None:
        self._created.append(args)

    def destroy_adam(self, *args: Any) -> None:
        if "_module" in vars(self):
            self._module.destroy_adam(*args)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *args, **kwargs: getattr(self._module, name)(*args, **kwargs)

    @functools.cached_property
    def _module(self) -> Any:
        module = self._builder().load()
        for args in self._created:
            module.create_adam(*args)
        return module


@contextlib.contextmanager
def deferring_builds() -> Iterator[None]:
    with (
        replaced(cpu_adam, CPUAdamBuilder=functools.partial(_DeferredOp, cpu_adam.CPUAdamBuilder)),
        replaced(fused_adam, FusedAdamBuilder=functools.partial(_DeferredOp, fused_adam.FusedAdamBuilder)),
    ):
        yield
