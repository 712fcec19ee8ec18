"""The hooks that torch runs around an optimizer's step. Each table of them is reached through a hook's handle."""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

Hooks = list[tuple[Any, Any]]  # each with the optimizer that it is for


def _table_of(register: Callable[[Any], Any]) -> Any:
    with register(None) as handle:
        return handle.hooks_dict_ref()


_FOR_ALL = _table_of(register_optimizer_step_pre_hook), _table_of(register_optimizer_step_post_hook)


def step_hooks_of(members: Iterable[Any]) -> tuple[Hooks, Hooks]:
    """The program's hooks before and after the step, in torch's order. `members` begins with the outermost."""
    before: Hooks = []
    after: Hooks = []
    for member in filter(_takes_hooks, members):
        own = _own_tables(member)
        before += [(hook, member) for hook in (*_FOR_ALL[0].values(), *own[0].values()) if _is_the_programs(hook)]
        after[:0] = [(hook, member) for hook in (*own[1].values(), *_FOR_ALL[1].values()) if _is_the_programs(hook)]
    return before, after


def run_hooks(hooks: Hooks) -> None:
    for hook, optimizer in hooks:
        hook(optimizer, (optimizer,), {})


def is_hook_table(name: str, value: Any) -> bool:
    """Of an optimizer's attribute."""
    return isinstance(value, OrderedDict) and name.endswith("hooks")


@contextlib.contextmanager
def without_step_hooks(members: Iterable[Any]) -> Iterator[None]:
    own = (table for member in filter(_takes_hooks, members) for table in _own_tables(member))
    tables = [(table, dict(table)) for table in (*_FOR_ALL, *own)]
    for table, _ in tables:
        table.clear()
    try:
        yield
    finally:
        for table, hooks in tables:
            table.update(hooks)


def _own_tables(optimizer: Any) -> tuple[Any, Any]:
    return _table_of(optimizer.register_step_pre_hook), _table_of(optimizer.register_step_post_hook)


def _is_the_programs(hook: Any) -> bool:
    return not str(getattr(hook, "__module__", "")).startswith("deepspeed_ext.")


def _takes_hooks(optimizer: Any) -> bool:
    """A class that only wraps others may never have called `Optimizer.__init__`."""
    return any(is_hook_table(name, value) for name, value in vars(optimizer).items())
