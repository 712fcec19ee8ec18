"""One backward pass: from the taps' gradients to each weight's numbers.

Note [Audit]
Before autograd runs a graph, we walk it, stepping over each tap straight to its operands. So a walk that arrives at a
selected weight, or at a tensor made from one, has found a way for the gradient that no tap will see. The walk also
counts each weight's uses, which tells when its shares are complete. A reentrant checkpoint's graph is made only in
backward and is walked then. Its uses were counted in forward.
"""

import bisect
import functools
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from .._torch import AccumulateGrad, keeps_graph, node_number, without_autocast
from . import problems
from .documents import DocumentRows
from .products import Products, add_share
from .results import Pass
from .rows import Batch, NotAvailable, Owner, Rows
from .shares import Share, Sliced
from .taps import MIXES, Edge, Source, Tap


class Backward:
    def __init__(
        self,
        weights: dict[int, Source],
        owner: Owner,
        scale: float,
        against: Callable[[str], torch.Tensor | None] | None,
        around_function: Callable[[Any], list[Any]],
    ) -> None:
        self._weights, self._owner, self._scale, self._against = weights, owner, scale, against
        self._around_function = around_function
        self._numel = {source.key: source.shape.numel() for source in weights.values()}
        self.passes: dict[Batch, Pass] = {}
        self.problems: dict[str, str] = {}
        self.has_hidden_part = False  # in the graph that is walked next
        self._shares: dict[str | Tap, dict[Batch, list[Share]]] = {}
        self._troubles: dict[Tap, str] = {}
        self._mixing: str | None = None  # once backward has passed a place where samples depend on each other
        self._awaited: Counter[str] = Counter()
        self._hidden: Counter[str] = Counter()
        self._arrivals: Counter[str] = Counter()
        self._measured: set[str] = set()
        self._products = Products()
        self._hooks: list[Any] = []

    def survey(self, roots: Iterable[Edge], batches: Iterable[Batch] = ()) -> None:
        """See Note [Audit]. `batches` are those that may have a part in the graph."""
        stack = [(node, number, self._is_pure(node, number)) for node, number in roots if node is not None]
        seen: set[Any] = set()
        uses: Counter[str] = Counter()
        functions: list[Any] = []
        sequence = []
        while stack:
            node, number, is_tapped = stack.pop()
            if type(node) is AccumulateGrad:
                if (weight := self._weights.get(id(node.variable))) is not None:
                    self.blame(weight.key, problems.UNSEEN)
                continue
            notes, tap = node.metadata, None
            if notes:
                if (place := notes.get((self._owner, MIXES))) and (node, MIXES) not in seen:
                    seen.add((node, MIXES))
                    self._hooks.append(node.register_prehook(functools.partial(self._on_mixing, place)))
                tap = notes.get((self._owner, number))
            if tap is not None and tap.layout is None and not is_tapped:
                self.blame(tap, problems.NO_ROW)
            if (tap or node) in seen:
                continue
            seen.add(tap or node)
            sequence.append(node_number(node))
            if tap is None:
                stack += [(following, at, False) for following, at in node.next_functions if following is not None]
                if isinstance(node, BackwardCFunction):
                    functions.append(node)
                continue
            self._hook(tap, node, number)
            stack += [(following, at, False) for following, at in tap.edges]
            for source in tap.sources:
                if source.edge is not None:
                    stack.append((source.edge[0], source.edge[1], True))
                elif isinstance(source.key, str):
                    uses[source.key] += 1
        self._expect(uses, sorted(sequence), batches)
        for node in functions:
            if node.name() == "SyncBatchNormBackward":
                self._hooks.append(node.register_prehook(functools.partial(self._on_mixing, "a SyncBatchNorm")))
            elif self.has_hidden_part:
                self._hooks += self._around_function(node)
        self.has_hidden_part = False

    def note_arrival(self, name: str) -> None:
        """Autograd has given the weight a gradient, which must come from a graph that was walked."""
        self._arrivals[name] -= 1
        if self._arrivals[name] < 0:
            self.blame(name, problems.UNSEEN)

    def finish(self) -> None:
        with torch.no_grad():
            for name in [key for key in self._shares if isinstance(key, str)]:
                self._measure(name)
            for batch in [batch for batch in self.passes if batch.documents]:
                self.passes[batch] = self._joined(batch)

    def _joined(self, batch: Batch) -> Pass:
        """Puts the groups of a batch's documents back in order."""
        groups, device = batch.documents.groups, batch.documents.device
        parts = [self.passes.pop(group.batch, Pass(0, group.batch.size, 1)) for group in groups]
        order = (
            torch.tensor([number for group in groups for number in group.numbers], device="cpu").argsort().to(device)
        )
        joined = Pass(batch.number, len(order), self._scale)
        for kind in ("norms", "dots"):
            for name in {name: None for part in parts for name in getattr(part, kind)}:
                values = (getattr(part, kind).get(name) for part in parts)
                filled = [
                    torch.zeros(p.size, device=device) if v is None else v for p, v in zip(parts, values, strict=True)
                ]
                getattr(joined, kind)[name] = torch.cat(filled)[order]
        return joined

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _expect(self, uses: Counter[str], sequence: list[int], batches: Iterable[Batch]) -> None:
        self._awaited.update(uses)
        self._hidden -= uses
        self._arrivals.update(uses.keys())
        for batch in batches:
            at = bisect.bisect_left(sequence, batch.nodes.start)
            if at < len(sequence) and sequence[at] in batch.nodes:
                self._pass_of(batch)
                self._hidden += batch.hidden_uses
                self.has_hidden_part |= batch.has_hidden_part

    def _hook(self, tap: Tap, node: Any, number: int) -> None:
        self._hooks.append(node.register_prehook(functools.partial(self._on_gradient, tap, number)))
        if tap.operation is None and tap.sources:
            self._hooks.append(node.register_hook(functools.partial(self._check_handed_on, tap.sources[0], number)))

    def _check_handed_on(self, source: Source, number: int, returned: Any, given: Any) -> None:
        grad = given[number]
        if grad is not None and not any(out is not None and out.is_set_to(grad) for out in returned):
            self.blame(source.key, problems.UNSEEN)

    def _on_mixing(self, place: str, grads: Any) -> None:
        self._mixing = problems.mixing(place)

    def _on_gradient(self, tap: Tap, number: int, grads: tuple[torch.Tensor | None, ...]) -> None:
        with torch.no_grad(), without_autocast():
            self._pull_back(tap, grads[number])
            for source in tap.sources:
                if isinstance(name := source.key, str):
                    self._awaited[name] -= 1
                    if self._awaited[name] <= 0 and not self._hidden[name]:
                        self._measure(name)
        if not keeps_graph():
            tap.release()

    def _pull_back(self, tap: Tap, grad: torch.Tensor | None) -> None:
        shares, trouble = self._shares.pop(tap, {}), self._troubles.pop(tap, None)
        if grad is None:
            return
        blamed = tap.sources
        if isinstance(tap.layout, Rows):
            (batch, dim, run), own = tap.layout, tap.region.of(grad) if tap.region else grad
            groups: list[Any] = (
                [DocumentRows(group, dim, run) for group in batch.documents.groups] if batch.documents else []
            )
            shares = {rows.batch: [Sliced(own, rows)] for rows in groups or [tap.layout]}
            trouble = self._mixing
        elif tap.layout is not None:
            trouble = problems.not_rows(tap.layout, tap.name)
            if tap.name in ("add", "sub") and not grad.ndim:  # a regulariser, which flows through no sample
                blamed = [source for source in blamed if not source.is_pure]
        if grad.is_complex():
            trouble = problems.COMPLEX
        if trouble is None:
            try:
                for batch, of_batch in shares.items():
                    for share in of_batch:
                        for source, found in zip(tap.sources, tap.pull_back(share), strict=True):
                            add_share(self._shares.setdefault(source.key, {}).setdefault(batch, []), found)
            except NotAvailable as reason:
                trouble = problems.not_repeatable(tap.name, str(reason))
        for source in blamed if trouble is not None else ():
            self.blame(source.key, trouble or "")

    def _measure(self, name: str) -> None:
        against = self._against and self._against(name)  # whatever else happens: other ranks may be gathering it
        shares = self._shares.pop(name, {})
        if shares and name in self._measured:
            self.blame(name, problems.UNCOUNTED)
        if not shares or name in self.problems:
            return
        self._measured.add(name)
        for batch, of_batch in shares.items():
            self._pass_of(batch).add(name, *self._products.measure(of_batch, self._numel[name], against))

    def _pass_of(self, batch: Batch) -> Pass:
        if batch not in self.passes:
            self.passes[batch] = Pass(batch.number, batch.size, self._scale)
        return self.passes[batch]

    def blame(self, key: str | Tap, problem: str) -> None:
        if isinstance(key, str):
            self.problems.setdefault(key, problem)
        else:
            self._troubles.setdefault(key, problem)

    def _is_pure(self, node: Any, number: int) -> bool:
        """A regulariser may have a backward pass of its own."""
        tap = node.metadata.get((self._owner, number))
        return tap is not None and tap.is_pure
