"""The samples with the largest gradient norms, and with the largest losses, in a window."""

import contextlib
import functools
import math
import statistics
from collections.abc import Callable, Mapping
from typing import Any

import torch

from .._torch import without_function_modes
from ..config.settings import MonitorSettings
from ..errors import DeepSpeedExtError
from ..gradients.window import Window
from ..log import WarnOnce, listing
from ..per_sample.results import Findings, Samples
from .batches import SeenBatch

Block = Callable[[Callable[[Findings], None]], contextlib.AbstractContextManager[Samples]]
Entry = dict[str, Any]
_LISTS = {"norm": "samples", "loss": "samples_by_loss"}  # the record's field for each figure


class SampleWatch:
    """Owns a per-sample block, which is open from the first forward pass of a recorded update until its record."""

    def __init__(self, settings: MonitorSettings, window: Window) -> None:
        self._count, self._tokens, self._window = settings.samples, settings.sample_tokens, window
        self._block, self._warn = contextlib.ExitStack(), WarnOnce()
        self._samples: Samples | None = None
        self._passes: dict[int, list[tuple[SeenBatch | None, torch.Tensor | None]]] = {}  # norms, by micro-step

    def open(self, block: Block) -> None:
        if self._samples is None:
            try:
                self._samples = self._block.enter_context(block(self._take))
            except DeepSpeedExtError as error:
                self._warn(f"the monitor names no samples. {error}", key="none")

    def see(self, model: torch.nn.Module, args: tuple[Any, ...], inputs: Mapping[str, Any], outputs: Any) -> None:
        """After a forward pass."""
        if self._samples is not None:
            with without_function_modes():
                self._samples._findings.note_forward(SeenBatch(model, args, inputs, outputs))

    def close(self) -> None:
        self._block.close()
        self._samples, self._passes = None, {}

    def fields(self, is_regular: bool) -> dict[str, Any]:
        """For the record, over all ranks, which must all ask."""
        entries = [entry for micro_step in self._passes for entry in self._entries(micro_step)]
        is_bypassed = is_regular and not entries and self._window.backwards > 0
        self.close()
        own = {
            figure: {
                "values": [entry[figure] for entry, _ in entries if entry.get(figure) is not None],
                "top": [entry | quote() for entry, quote in self._top(entries, figure, lambda each: each[0])],
            }
            for figure in _LISTS
        }
        everyones, fields = self._window.comm.rank_sync.collect(own), {}
        for figure, field in _LISTS.items():
            if top := self._top([entry for each in everyones for entry in each[figure]["top"]], figure, dict):
                fields[field] = top
            if values := [value for each in everyones for value in each[figure]["values"]]:
                fields[f"median_sample_{figure}"] = statistics.median(values)
        if is_bypassed and not fields:
            self._warn(
                "the monitor names no samples, because the loss does not come from a call of the engine with the batch "
                "as tensors. Calling the model inside it, or one of its parts, bypasses the engine.",
                key="none",
            )
        return fields

    def _entries(self, micro_step: int) -> list[tuple[Entry, Callable[[], Entry]]]:
        entries: list[tuple[Entry, Callable[[], Entry]]] = []
        first_row = 0
        for batch, norms in self._passes[micro_step]:
            if batch is not None and (not batch.spans or (norms is not None and len(norms) != len(batch.spans))):
                batch = None
            rows = [span.row for span in batch.spans] if batch else range(0 if norms is None else len(norms))
            figures = batch.losses() if batch else [{} for _ in rows]
            for known, norm in zip(figures, [] if norms is None else norms.tolist(), strict=False):
                known["norm"] = norm
            for number, (row, known) in enumerate(zip(rows, figures, strict=True)):
                entry: Entry = {"rank": torch.distributed.get_rank(), "micro_step": micro_step, "row": first_row + row}
                entry |= {"document": number - rows.index(row)} if batch and batch.has_documents else {}
                entry |= {name: value if math.isfinite(value) else None for name, value in known.items()}
                quote = functools.partial(batch.quote, number, self._tokens) if batch and self._tokens else dict
                entries.append((entry, quote))
            first_row += rows[-1] + 1 if rows else 0
        return entries

    def _top(self, items: list[Any], figure: str, entry_of: Callable[[Any], Entry]) -> list[Any]:
        """A figure that is not finite is None, and comes first."""
        ranked = [(value, item) for item in items if (value := entry_of(item).get(figure, "")) != ""]
        ranked.sort(key=lambda pair: -math.inf if pair[0] is None else -pair[0])
        return [item for _, item in ranked[: self._count]]

    def _take(self, findings: Findings) -> None:
        """After a backward pass, which may have been another model's."""
        if self._samples is None or not (findings.passes or findings.problems):
            return
        micro_step = self._window.backwards - 1
        self._passes = {at: each for at, each in self._passes.items() if at < micro_step}  # or their window was dropped
        weights = [name for name, param in findings.selected.items() if id(param) not in findings.frozen]
        usable = [name for name in weights if name not in findings.problems]
        if left_out := [name for name in weights if name in findings.problems]:
            outcome = (
                f"leaves {listing(left_out, most=3)} out of the samples' norms" if usable else "has no samples' norms"
            )
            self._warn(f"the monitor {outcome}. {self._samples._reason(left_out[0])}", key="left out")
        parts = sorted(findings.passes, key=lambda part: part.number)
        self._passes[micro_step] = [
            (
                findings.forwards.get(part.number),
                part.table("norms", usable, findings.device).norm(dim=0) if usable else None,
            )
            for part in parts
        ]
        findings.passes.clear()
        findings.problems.clear()
