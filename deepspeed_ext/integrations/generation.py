"""Has transformers' `generate` gather a model that fits stage 3's limits once, and not for each token."""

import functools
import sys
from typing import Any

from ..patching import Patches
from ..zero3.program_reads import keeping_whole


def gather_once() -> None:
    if (module := sys.modules.get("transformers.generation.utils")) is not None:
        _wrap_generate(module.GenerationMixin)


@functools.cache
def _wrap_generate(mixin: Any) -> Patches:
    patches, stock = Patches(), mixin.generate

    @functools.wraps(stock)
    def generate(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        with keeping_whole(list(model.parameters())):
            return stock(model, *args, **kwargs)

    patches.set(mixin, "generate", generate)
    return patches
