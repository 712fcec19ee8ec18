"""Routes `zero_grad` of the user's own model and optimizer to the engine's rule."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from ..patching import Patches


class _Redirect:
    def __init__(self, owner: Any, rule: Callable[[bool], None]) -> None:
        self._owner, self._rule = weakref.ref(owner), rule

    def __call__(self, set_to_none: bool = True) -> None:
        self._rule(set_to_none)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model has no engine, and gets its own method back."""
        owner: Any = self._owner()
        return functools.partial, (type(owner).zero_grad, owner)


def redirect_zero_grad(owner: Any, rule: Callable[[bool], None], patches: Patches) -> None:
    patches.set(owner, "zero_grad", _Redirect(owner, rule))
