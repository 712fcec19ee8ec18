"""Names the weight when the program computes with one that ZeRO-3 has partitioned, and that so has no elements."""

import re
from typing import Any

import torch

from .._torch import output_sizes, tree_leaves
from ..errors import UnsupportedError
from ..gradients.param_index import ParamIndex
from ..log import listing
from ..patching import Patches
from .params import has_partition, is_partitioned

_NAME = "partitioned_name"
_SPEAKS_OF_NO_ELEMENTS = re.compile(r"[\[(]0[\])]")


def _error(names: list[str]) -> UnsupportedError:
    return UnsupportedError(
        f"{listing(names, most=3)} was used outside its module's forward, where ZeRO-3 has it partitioned. "
        "Compute with deepspeed_ext.full_param(param) instead. To change weights, as a merge of "
        "adapters does, use `with deepspeed.zero.GatheredParameters(params, modifier_rank=0):`."
    )


class _NamesItself:
    """Changes nothing but the error of an operation that fails."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def names() -> list[str]:
            tensors = (leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, _NamesItself))
            return [vars(tensor)[_NAME] for tensor in tensors if not run(torch.Tensor.numel, types, (tensor,), {})]

        run: Any = torch.nn.Parameter.__torch_function__
        try:
            result = run(func, types, args, kwargs or {})
        except (RuntimeError, IndexError, ValueError) as error:
            if found := names():
                raise _error(found) from error
            raise
        is_derived = type(result) is torch.Tensor and not result.numel() and func.__name__ in _VIEWS_AND_CASTS
        if is_derived and (found := names()):
            result = result.as_subclass(_Derived)
            vars(result)[_NAME] = found[0]
        return result


_VIEWS_AND_CASTS = {"__get__", "t", "to", "float", "half", "bfloat16", "type_as", "contiguous"}


class _Read(_NamesItself, torch.nn.Parameter):
    pass


class _Derived(_NamesItself, torch.Tensor):
    pass


class PartitionedUse:
    """Owns the parameters that the program has taken from their modules since the last pass, while they were empty."""

    def __init__(self, param_index: ParamIndex, patches: Patches) -> None:
        self._names = {param: name for name, param in param_index.params.items() if has_partition(param)}
        self._marks = Patches()
        patches.on_undo(self.unmark)

    def mark(self, param: Any) -> None:
        """The program has read it outside any forward."""
        if torch.is_grad_enabled() and type(param) is torch.nn.Parameter and is_partitioned(param):
            self._marks.set(param, _NAME, self._names[param])
            self._marks.set(param, "__class__", _Read)

    def unmark(self) -> None:
        """A pass begins, and should not pay for the marks."""
        self._marks.undo()

    def explain(self, error: RuntimeError, loss: torch.Tensor) -> None:
        """For an error in backward: raises ours instead if an operation on an empty weight is in the graph."""
        if not _SPEAKS_OF_NO_ELEMENTS.search(str(error)):
            return
        found: dict[str, None] = {}
        nodes: list[Any] = [loss.grad_fn] if loss.grad_fn is not None else []
        seen = set(nodes)
        while nodes:
            node = nodes.pop()
            for source, _ in node.next_functions:
                param = getattr(source, "variable", None)
                if param in self._names and max(output_sizes(node)) <= 1 < param.ds_numel:
                    found[self._names[param]] = None
                if source is not None and source not in seen:
                    seen.add(source)
                    nodes.append(source)
        if found:
            raise _error(list(found)) from error
