"""Holds back what stage 3's constructor prepares for DeepSpeed's own passes and step, which our path only undoes.

That is most of its time: it gathers every weight to put a hook on it, defines two classes for each module, and fills
a whole partition of gradients in fp32.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3 as Stage3

from ..patching import Patches


@contextlib.contextmanager
def postponing() -> Iterator[list[Callable[[], object]]]:
    """Yields the calls that were left out, for an engine that turns out to be on DeepSpeed's own path."""
    patches, calls = Patches(), list[Callable[[], object]]()

    def postpone(owner: type, name: str, unless: Callable[[Any], bool] = lambda instance: False) -> None:
        stock = getattr(owner, name)

        def method(instance: Any, /, *args: Any, **kwargs: Any) -> None:
            call = functools.partial(stock, instance, *args, **kwargs)
            call() if type(instance) is not owner or unless(instance) else calls.append(call)

        patches.set(owner, name, method)

    postpone(DeepSpeedZeRoOffload, "_register_deepspeed_module")
    postpone(Stage3, "create_reduce_and_remove_grad_hooks")
    postpone(Stage3, "initialize_optimizer_states", unless=_has_swap_files)
    try:
        yield calls
    finally:
        patches.undo()


def _has_swap_files(wrapper: Any) -> bool:
    return bool(wrapper.swap_optimizer or wrapper.params_in_nvme_and_cpu)
