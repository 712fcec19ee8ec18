"""An embedding with `max_norm` shortens the rows that it looks up, and each rank looks up others."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..comm.group import CommGroup
from ..patching import Patches


def renormalizing(model: nn.Module) -> list[Any]:
    embeddings = (each for each in model.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag))
    return [each for each in embeddings if each.max_norm is not None]


def share_renormalization(embedding: Any, group: CommGroup, patches: Patches) -> Callable[..., None]:
    """Returns a step hook that shortens, on every rank, the rows that any has looked up. It needs a whole weight."""
    with torch.inference_mode(False):
        seen = torch.zeros(embedding.num_embeddings, dtype=torch.int32, device=embedding.weight.device)

    def note(module: nn.Module, args: Any, kwargs: Any) -> None:
        seen.index_fill_(0, (args[0] if args else kwargs["input"]).reshape(-1).long(), 1)

    def share(engine: object) -> None:
        rows = group.total(seen).nonzero().view(-1)
        torch.embedding_renorm_(embedding.weight.data, rows, embedding.max_norm, embedding.norm_type)
        seen.zero_()

    patches.add_hook(embedding.register_forward_pre_hook(note, with_kwargs=True))
    return share
