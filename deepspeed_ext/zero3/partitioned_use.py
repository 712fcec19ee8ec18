"""Without "gather_on_use": names the weight when the program computes with one that is partitioned, or saves it."""

import contextlib
import contextvars
import re
from collections.abc import Iterator
from typing import Any

import torch

from .._torch import next_node_number, no_torch_function, node_number, output_sizes, tree_leaves
from ..errors import UnsupportedError
from ..gradients.param_index import ParamIndex
from ..log import listing, warn
from ..patching import Patches
from .params import has_partition, is_partitioned

_NAME = "partitioned_name"
_is_saving_on_purpose = contextvars.ContextVar("is_saving_on_purpose", default=False)
_SPEAKS_OF_NO_ELEMENTS = re.compile(r"[\[(]0[\])]")


def _error(names: list[str]) -> UnsupportedError:
    return UnsupportedError(
        f"{listing(names, most=3)} was used outside its module's forward, where ZeRO-3 has it partitioned. "
        'Set "gather_on_use": true in the "deepspeed_ext" config, or compute with deepspeed_ext.full_param(param). To '
        "change weights without that key, as a merge of adapters does, "
        "use `with deepspeed.zero.GatheredParameters(params, modifier_rank=0):`."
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


def is_plain_parameter(param: torch.Tensor) -> bool:
    return type(param) in (torch.nn.Parameter, _Read)


class _Derived(_NamesItself, torch.Tensor):
    pass


class _Saved(torch.Tensor):
    """An empty weight in a state dict. Savers pickle it, or look at its storage."""

    __torch_function__ = no_torch_function

    def untyped_storage(self) -> Any:
        warn(
            "the weights that are being saved are empty, because ZeRO-3 has them partitioned. Set "
            '"gather_on_use": true in the "deepspeed_ext" config, or save with engine.save_16bit_model().'
        )
        return super().untyped_storage()

    def __reduce_ex__(self, protocol: Any) -> Any:
        self.untyped_storage()
        return self.detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.clone()


def _mark_saved(module: torch.nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    for name, param in () if _is_saving_on_purpose.get() else module.named_parameters(recurse=False):
        value = state.get(prefix + name)
        if type(value) is torch.Tensor and not value.numel() and has_partition(param):
            value.__class__ = _Saved


@contextlib.contextmanager
def saving_on_purpose() -> Iterator[None]:
    """It holds for all engines, since earlier ones may have their hooks on the same model."""
    token = _is_saving_on_purpose.set(True)
    try:
        yield
    finally:
        _is_saving_on_purpose.reset(token)


class PartitionedUse:
    """Owns the parameters that the program has taken from their modules since the last pass, while they were empty."""

    def __init__(self, model: torch.nn.Module, param_index: ParamIndex, patches: Patches) -> None:
        self._names = {param: name for name, param in param_index.params.items() if has_partition(param)}
        self._marks = Patches()
        patches.on_undo(self.unmark)
        self._blocks: dict[torch.Tensor, range] = {}  # autograd's nodes from each weight's last `GatheredParameters`
        for module in model.modules():
            if any(map(has_partition, module.parameters(recurse=False))):
                patches.add_hook(module.register_state_dict_post_hook(_mark_saved))

    def note_block(self, params: list[Any], is_entered: bool) -> None:
        now = next_node_number()
        for param in params:
            self._blocks[param] = range(now if is_entered else self._blocks.get(param, range(now, now)).start, now)

    def mark(self, param: Any) -> None:
        """The program has read it outside any forward."""
        if (
            torch.is_grad_enabled()
            and type(param) is torch.nn.Parameter
            and is_partitioned(param)
            and not param.numel()
        ):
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
                if param in self._names and node_number(node) in self._blocks.get(param, ()):
                    raise UnsupportedError(
                        f"{self._names[param]} was used inside a GatheredParameters block, which has partitioned it "
                        "again before backward. Compute with deepspeed_ext.full_param(param) instead, or set "
                        '"gather_on_use": true in the "deepspeed_ext" config and leave the block out.'
                    ) from error
                if source is not None and source not in seen:
                    seen.add(source)
                    nodes.append(source)
        if found:
            raise _error(list(found)) from error
