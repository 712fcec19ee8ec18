"""Samples that are the documents of packed rows.

Note [Documents]
The capture follows each *position* as it would a row, so it knows where the tokens lie in every tensor, and refuses
what moves them or combines them. Attention is the one exception, once its mask is seen to keep the documents apart.
At a tap, the positions are regrouped into documents. Those of like length share a batch, padded to the longest.
"""

import functools
import itertools
from typing import Any, NamedTuple

import torch

from .calls import Call
from .rows import Batch, Layout, NotAvailable, Rows


class Span(NamedTuple):
    row: int
    start: int
    stop: int


def find_documents(position_ids: torch.Tensor, rows: int) -> list[Span]:
    """Row by row. A document begins wherever the position does not rise."""
    positions = (position_ids[0] if position_ids.ndim == 3 else position_ids).expand(rows, -1)  # 3: rotary, by axis
    starts = torch.nn.functional.pad(positions.diff() <= 0, (1, 0), value=True).nonzero().tolist()
    ends = (
        [stop if next_row == row else positions.shape[1]]
        for (row, _), (next_row, stop) in itertools.pairwise([*starts, (-1, 0)])
    )
    return [Span(*start, *end) for start, end in zip(starts, ends, strict=True)]


class Group:
    """Documents whose lengths are within a factor of two."""

    def __init__(self, documents: "Documents", numbers: list[int]) -> None:
        self.numbers, self.row_count, self.length = numbers, documents.row_count, documents.batch.size
        self.batch = Batch(len(numbers), documents.batch.number, documents.batch.owner)
        self.spans = [documents.spans[number] for number in numbers]
        rows, starts, stops = torch.tensor(self.spans, device=documents.device).T[:, :, None]
        places = starts + torch.arange(max(stop - start for _, start, stop in self.spans), device=documents.device)
        self.rows, self.places, self.is_padding = rows, places.clamp(max=self.length - 1), places >= stops


class DocumentRows(NamedTuple):
    """Stands for `Rows` in a share. Index `i` along `dim` is position `i // run % length`."""

    group: Group
    dim: int
    run: int

    @property
    def batch(self) -> Batch:
        return self.group.batch

    def tokens(self, tensor: torch.Tensor, width: int) -> torch.Tensor:
        group = self.group
        picked = self._by_row(tensor)[group.rows, :, group.places]
        return picked.masked_fill_(group.is_padding[:, :, None, None], 0).reshape(group.batch.size, -1, width)

    def only(self, tensor: torch.Tensor, sample: int) -> torch.Tensor:
        (row, start, stop), by_row = self.group.spans[sample], self._by_row(tensor)
        result = by_row.new_zeros(by_row.shape)
        result[row, :, start:stop] = by_row[row, :, start:stop]
        return result.view(tensor.shape)

    def split(self, tensor: torch.Tensor) -> torch.Tensor:
        return torch.stack([self.only(tensor, sample) for sample in range(self.batch.size)])

    def reshaped(self, shape: torch.Size, new_shape: torch.Size) -> None:
        return None

    def summed(self, tensor: torch.Tensor, shape: list[int]) -> torch.Tensor:
        """Each document's part, summed to a shape of as many dimensions."""
        size, inner = self.batch.size, tensor.shape[self.dim + 1 :]
        if any(length > 1 for length in shape[: self.dim + 1]):
            return torch.stack([self.only(tensor, sample).sum_to_size(shape) for sample in range(size)])
        return self.tokens(tensor, inner.numel()).sum(1).view(size, *inner).sum_to_size(size, *shape[self.dim + 1 :])

    def _by_row(self, tensor: torch.Tensor) -> torch.Tensor:
        """As (rows, anything, positions, anything)."""
        count, length = self.group.row_count, self.group.length
        outermost = tensor.shape[0] if self.dim else tensor.shape[0] // (length * self.run)
        if count > 1 and outermost != count:
            raise NotAvailable("the packed rows do not lie along its first dimension")
        return tensor.reshape(count, -1, length, self.run * tensor.shape[self.dim + 1 :].numel())


class Documents:
    """Those of one forward pass. `batch` is its positions. See Note [Documents]."""

    def __init__(self, batch: Batch, spans: list[Span], device: torch.device) -> None:
        self.batch, self.spans, self.device, self.row_count = batch, spans, device, spans[-1].row + 1
        by_length: dict[int, list[int]] = {}
        for number, (_, start, stop) in enumerate(spans):
            by_length.setdefault((stop - start).bit_length(), []).append(number)
        self.groups = [Group(self, numbers) for numbers in by_length.values()]
        self._checked: torch.Tensor | None = None  # the layers share one mask

    def attend(self, call: Call, layouts: list[Layout | None]) -> bool | None:
        """For a part of attention, whether it keeps the documents apart. Its output then has the queries' positions."""
        places = [
            each.dim - t.ndim if isinstance(each, Rows) else None for t, each in zip(call.args, layouts, strict=False)
        ]
        if call.name == "scaled_dot_product_attention" and places[:3] == [-2, -2, -2]:
            if (mask := call.argument(3, "attn_mask")) is None:
                return False
            if mask is not self._checked:
                if self._crosses(mask if mask.dtype == torch.bool else mask > torch.finfo(mask.dtype).min / 2):
                    return False
                self._checked = mask
            return True
        if call.name in ("matmul", "bmm") and places[:2] in ([-2, -1], [-2, -2]):  # the scores, or their use
            return places[1] == -1 or not self._crosses(call.args[0] != 0)
        return None

    def _crosses(self, sees: torch.Tensor) -> bool:
        length = self.batch.size
        if sees.shape[-2:] != (length, length):
            return True
        rows = self.row_count if sees.ndim > 2 and len(sees) % self.row_count == 0 else 1
        return bool((sees.reshape(rows, -1, length, length).any(1) & self._are_different).any())

    @functools.cached_property
    def _are_different(self) -> Any:
        lengths = torch.tensor([stop - start for _, start, stop in self.spans], device="cpu")
        owners = torch.repeat_interleave(lengths).view(self.row_count, -1).to(self.device)
        return owners[:, :, None] != owners[:, None]
