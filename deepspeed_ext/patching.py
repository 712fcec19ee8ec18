"""All the ways in which the package changes objects that are not its own."""

import contextlib
import inspect
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from .errors import UnsupportedError

_ABSENT = object()


class _Layers(list[Any]):
    """The values that one attribute has been given, the original first."""


_layers: "weakref.WeakValueDictionary[tuple[int, str], _Layers]" = weakref.WeakValueDictionary()


class Patches:
    """Owns lasting changes, until `undo`. Several engines may patch one attribute, and undo in any order."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], None]] = []

    def set(self, owner: Any, name: str, value: Any) -> None:
        """Setting `__class__` makes an object that DeepSpeed has built an instance of our subclass."""
        layers = _layers.get((id(owner), name))
        if layers is None or layers[-1] is not _read(owner, name):
            layers = _layers[id(owner), name] = _Layers([_read(owner, name)])
        layers.append(value)
        _write(owner, name, value)

        def undo() -> None:
            is_untouched = _read(owner, name) is layers[-1]
            del layers[max(i for i, layer in enumerate(layers) if layer is value)]
            if is_untouched:
                _write(owner, name, layers[-1])

        self._undo.append(undo)

    def add_hook(self, handle: Any) -> None:
        self._undo.append(handle.remove)

    def on_undo(self, callback: Callable[[], None]) -> None:
        self._undo.append(callback)

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()


@contextlib.contextmanager
def replaced(owner: Any, **attributes: Any) -> Iterator[None]:
    """For the length of a block, as to steer one call into DeepSpeed's code past a part that we do ourselves."""
    before = {name: _read(owner, name) for name in attributes}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        for name, value in before.items():
            _write(owner, name, value)


def with_globals(function: Any, **replacements: Any) -> Any:
    """The same function, seeing some of its module's names replaced. The original stays as it is."""
    for name in replacements:
        if name not in function.__code__.co_names:
            raise UnsupportedError(f"deepspeed_ext relies on {function.__qualname__} using {name}, which it does not.")
    scope = {**function.__globals__, **replacements}
    return types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__, function.__closure__)


def copy_of(function: types.FunctionType) -> types.FunctionType:
    parts = (function.__code__, function.__globals__, function.__name__, function.__defaults__, function.__closure__)
    copy = types.FunctionType(*parts)
    copy.__annotations__ = function.__annotations__
    return copy


@contextlib.contextmanager
def redirected(function: types.FunctionType, target: Callable[..., Any]) -> Iterator[None]:
    """For the length of a block, a call of `function` is one of `target`, also for those who hold it already."""
    signature, before = inspect.signature(function), (function.__code__, function.__defaults__, function.__kwdefaults__)
    function.__code__, function.__defaults__, function.__kwdefaults__ = _pass_on.__code__, None, {"target": target}
    try:
        with replaced(function, __signature__=signature):
            yield
    finally:
        function.__code__, function.__defaults__, function.__kwdefaults__ = before


def _pass_on(*args: Any, target: Callable[..., Any], **kwargs: Any) -> Any:
    return target(*args, **kwargs)


def _read(owner: Any, name: str) -> Any:
    return type(owner) if name == "__class__" else vars(owner).get(name, _ABSENT)


def _write(owner: Any, name: str, value: Any) -> None:
    if name == "__class__" or isinstance(owner, type):
        delattr(owner, name) if value is _ABSENT else setattr(owner, name, value)
    elif value is _ABSENT:
        vars(owner).pop(name, None)
    else:
        vars(owner)[name] = value
