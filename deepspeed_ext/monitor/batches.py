"""What a forward pass tells of its samples besides their gradients: where they lie, their losses and their tokens."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from ..per_sample.documents import Span, find_documents

_IGNORED = -100
_SCRATCH = 1 << 22  # logits at a time


def is_packed(inputs: Mapping[str, Any]) -> bool:
    """A mask of zeros and ones means padding, where positions may repeat. Some stacks number the documents in it."""
    mask = inputs.get("attention_mask")
    return not (isinstance(mask, torch.Tensor) and mask.ndim == 2 and bool(mask.max() <= 1))


class _Text(NamedTuple):
    ids: torch.Tensor
    mask: torch.Tensor | None

    @classmethod
    def of(cls, ids: Any, mask: Any) -> "_Text | None":
        if not isinstance(ids, torch.Tensor) or ids.ndim != 2 or ids.is_floating_point():
            return None
        return cls(ids, mask if isinstance(mask, torch.Tensor) and mask.shape == ids.shape else None)

    def within(self, span: Span) -> tuple[torch.Tensor, torch.Tensor]:
        """The span's tokens without padding, and which of its places hold them."""
        ids = self.ids[span.row, span.start : span.stop].cpu()
        is_real = ids >= 0
        if self.mask is not None:
            is_real &= self.mask[span.row, span.start : span.stop].cpu() != 0
        return ids[is_real], is_real


class SeenBatch:
    """Owns a batch's token ids and token losses, until the record."""

    def __init__(self, model: torch.nn.Module, args: tuple[Any, ...], inputs: Mapping[str, Any], outputs: Any) -> None:
        ids, labels = inputs.get("input_ids", args[0] if args else None), inputs.get("labels")
        losses = _token_losses(model, inputs, outputs)
        text, self._source = _Text.of(ids, inputs.get("attention_mask")), None
        has_own_ids = getattr(ids, "shape", None) != getattr(losses, "shape", None) or _is_encoder_decoder(model)
        if losses is not None and losses.shape[1] > 1 and has_own_ids:  # the losses are a decoder's
            text, self._source = _Text.of(labels, None), text
        self._text, self._losses = text, losses
        self.spans: list[Span] = []
        self.has_documents = False
        if (table := text.ids if text else losses) is not None:
            rows, length = table.shape
            positions = inputs.get("position_ids")
            if isinstance(positions, torch.Tensor) and positions.shape[-1] == length and is_packed(inputs):
                self.spans = find_documents(positions, rows)
            self.has_documents = len(self.spans) > rows
            self.spans = self.spans if self.has_documents else [Span(row, 0, length) for row in range(rows)]

    def losses(self) -> list[dict[str, float]]:
        """Each sample's mean over its labelled tokens, and their number."""
        if self._losses is None:
            return [{} for _ in self.spans]
        self._losses = self._losses.cpu()
        labelled = (losses[losses != -math.inf] for losses in map(self._losses_in, self.spans))
        return [{"loss": each.mean().item(), "labelled": len(each)} if len(each) else {} for each in labelled]

    def quote(self, number: int, most: int) -> dict[str, Any]:
        """Up to `most` of a sample's tokens, around the one with the largest loss, and as many of an encoder's."""
        if self._text is None:
            return {}
        ids, is_real = self._text.within(span := self.spans[number])
        has_worst = self._losses is not None and self._losses.shape == self._text.ids.shape and len(ids)
        losses = self._losses_in(span)[is_real].nan_to_num(math.inf, math.inf, -math.inf) if has_worst else None
        worst = int(losses.argmax()) if losses is not None and losses.max() > -math.inf else None
        first = min(max((worst or 0) - most // 2, 0), max(len(ids) - most, 0))
        quote = {"tokens": ids[first : first + most].tolist()} | ({} if worst is None else {"worst": worst - first})
        if self._source and len(self._source.ids) == len(self._text.ids):
            quote["input_tokens"] = self._source.within(Span(span.row, 0, self._source.ids.shape[1]))[0][:most].tolist()
        return quote

    def _losses_in(self, span: Span) -> torch.Tensor:
        assert self._losses is not None
        if self._losses.shape[1] == 1:
            return self._losses[span.row]
        losses = self._losses[span.row, span.start : span.stop].to("cpu", copy=True)
        if span.start:  # the document before has predicted that one
            losses[0] = -math.inf
        return losses


@torch.no_grad()
def _token_losses(model: torch.nn.Module, inputs: Mapping[str, Any], outputs: Any) -> torch.Tensor | None:
    """At the place of each predicted token, and minus infinity where there is no label."""
    is_shifted = inputs.get("shift_labels") is not None
    labels, logits = inputs.get("shift_labels" if is_shifted else "labels"), _field(outputs, "logits")
    if not isinstance(labels, torch.Tensor) or labels.dtype != torch.long or labels.ndim not in (1, 2):
        return None
    following = labels if is_shifted or labels.ndim == 1 else _moved(labels, -1, _IGNORED)
    if logits is None:  # TRL's fused head has the result instead
        if (given := _field(outputs, "log_probs")) is None or given.ndim != 2 or len(given) != len(labels):
            return None
        if not 0 <= (missing := labels.shape[-1] - given.shape[1]) <= 1:
            return None
        losses = torch.nn.functional.pad(-given.float(), (0, missing))
        return _moved(losses.masked_fill_(following.to(losses.device) == _IGNORED, -math.inf), 1, -math.inf)
    if logits.shape[:-1] != labels.shape or logits.shape[-1] < 2:
        return None
    logits = logits if labels.ndim == 2 else logits[:, None]
    step = max(_SCRATCH // logits.shape[2], 1)
    totals = torch.stack([torch.cat([part.float().logsumexp(1) for part in row.split(step)]) for row in logits])

    def losses_for(targets: torch.Tensor) -> torch.Tensor:
        targets = targets.view(totals.shape).to(totals.device)
        is_label = (targets >= 0) & (targets < logits.shape[2])
        return (totals - logits.gather(2, (targets * is_label)[:, :, None])[:, :, 0]).where(is_label, -math.inf)

    if labels.ndim == 1:
        return losses_for(labels)
    causal = _moved(losses_for(following), 1, -math.inf)
    return causal if is_shifted else _as_the_model_does(model, inputs, outputs, causal, losses_for(labels))


def _as_the_model_does(
    model: torch.nn.Module, inputs: Mapping[str, Any], outputs: Any, causal: torch.Tensor, in_place: torch.Tensor
) -> torch.Tensor:
    """Logits predict the next label, or the one at their own place. The model's own loss tells which."""
    if (loss := _field(outputs, "loss")) is None or loss.numel() != 1:
        return causal if not _is_encoder_decoder(model) and hasattr(model, "generate") else in_place

    def error_of(losses: torch.Tensor) -> torch.Tensor:
        is_label = losses != -math.inf
        total, given = losses.where(is_label, 0).sum(), inputs.get("num_items_in_batch")
        counts = [is_label.sum(), *([] if given is None else [given])]
        return torch.stack([(total / count - loss).abs().reshape(()) for count in counts]).min()

    return torch.where(error_of(in_place) < error_of(causal), in_place, causal)


def _is_encoder_decoder(model: torch.nn.Module) -> bool:
    return bool(getattr(getattr(model, "config", None), "is_encoder_decoder", False))


def _moved(table: torch.Tensor, by: int, filler: float) -> torch.Tensor:
    return torch.nn.functional.pad(table, (by, -by), value=filler)


def _field(outputs: Any, name: str) -> torch.Tensor | None:
    value = outputs.get(name) if isinstance(outputs, Mapping) else getattr(outputs, name, None)
    return value if isinstance(value, torch.Tensor) else None
