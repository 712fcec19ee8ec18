"""The hooks that torch runs around an optimizer's step. Each table of them is reached through a hook's handle."""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

_FOR_ALL = (register_optimizer_step_pre_hook, register_optimizer_step_post_hook)


def step_hooks_of(optimizer: Any) -> tuple[list[Any], list[Any]]:
    """The program's hooks before and after the step, in torch's order. Our own may run any number of times."""
    before, after = (list(_table_of(register).values()) for register in _FOR_ALL)
    if _takes_hooks(optimizer):
        before += _table_of(optimizer.register_step_pre_hook).values()
        after[:0] = _table_of(optimizer.register_step_post_hook).values()
    return list(filter(_is_the_programs, before)), list(filter(_is_the_programs, after))


def _is_the_programs(hook: Any) -> bool:
    return not str(getattr(hook, "__module__", "")).startswith("deepspeed_ext.")


def run_step_hooks(optimizer: Any) -> None:
    """Around a step that does nothing."""
    if _takes_hooks(optimizer):
        torch.optim.Optimizer.profile_hook_step(lambda *args, **kwargs: None)(optimizer)


def is_hook_table(name: str, value: Any) -> bool:
    """Of an optimizer's attribute."""
    return isinstance(value, OrderedDict) and name.endswith("hooks")


@contextlib.contextmanager
def without_hooks_for_all_optimizers() -> Iterator[None]:
    tables = [(table, dict(table)) for table in map(_table_of, _FOR_ALL)]
    for table, _ in tables:
        table.clear()
    try:
        yield
    finally:
        for table, hooks in tables:
            table.update(hooks)


def _takes_hooks(optimizer: Any) -> bool:
    """A class that only wraps others may never have called `Optimizer.__init__`."""
    return any(is_hook_table(name, value) for name, value in vars(optimizer).items())


def _table_of(register: Callable[[Any], Any]) -> Any:
    with register(None) as handle:
        return handle.hooks_dict_ref()
