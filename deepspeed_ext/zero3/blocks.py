"""Finds the blocks of a model: the modules whose weights are gathered, and whose gradients are reduced, together.

A block is an item of a list of like modules, such as a decoder layer, or a module that holds no such list. A list
inside a block, such as one of experts, has blocks of its own. A module that is too large gives way to its children.
"""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from deepspeed.utils import z3_leaf_module
from torch import nn

from .params import full_shape


class Block(NamedTuple):
    module: nn.Module
    inner: list[nn.Module]  # without those of other blocks

    def parameters(self) -> list[nn.Parameter]:
        own = (module.parameters(recurse=z3_leaf_module(module)) for module in [self.module, *self.inner])
        return list(dict.fromkeys(param for params in own for param in params))


def find_blocks(model: nn.Module, most_live: float) -> list[Block]:
    """The model itself is the first. Two blocks fit in `most_live` elements, unless they are single layers."""
    limit = min(most_live, _numel(Block(model, list(model.modules())))) / 2
    blocks: dict[nn.Module, Block] = {}

    def visit(module: nn.Module, is_item: bool) -> None:
        if module in blocks:
            return
        inner, lists = _split(module)
        is_whole = module is not model and _is_callable(module) and not _is_list(module) and (is_item or not lists)
        if is_whole and _numel(block := Block(module, inner)) <= limit:
            blocks[module], below = block, lists
        else:
            blocks[module], below = Block(module, []), [module]
        for parent in below:
            for child in _children(parent):
                visit(child, _is_list(parent))

    visit(model, is_item=False)
    return list(blocks.values())


def largest_block(model: nn.Module, with_frozen: bool) -> int:
    """In elements, of those that have several layers."""
    blocks = (block for block in find_blocks(model, float("inf")) if block.inner)
    sizes = (
        sum(full_shape(p).numel() for p in block.parameters() if with_frozen or p.requires_grad) for block in blocks
    )
    return max(sizes, default=0)


def _split(module: nn.Module) -> tuple[list[nn.Module], list[nn.Module]]:
    """The modules inside, down to the lists of like modules, and those lists."""
    inner: list[nn.Module] = []
    lists: list[nn.Module] = []
    for child in _children(module):
        inner.append(child)
        deeper, deeper_lists = ([], [child]) if _is_list(child) else _split(child)
        inner += deeper
        lists += deeper_lists
    return list(dict.fromkeys(inner)), lists


def _children(module: nn.Module) -> Iterator[nn.Module]:
    return iter(()) if z3_leaf_module(module) else module.children()


def _is_list(module: nn.Module) -> bool:
    """The layers of an MLP in a `Sequential`, and the adapters in a `ModuleDict`, are too small to count."""
    if not isinstance(module, nn.ModuleList | nn.Sequential | nn.ModuleDict):
        return False
    items = (child for child in _children(module) if isinstance(module, nn.ModuleList) or any(child.named_children()))
    return any(count > 1 for count in Counter(map(type, items)).values())


def _is_callable(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _numel(block: Block) -> int:
    return sum(full_shape(param).numel() for param in block.parameters())
