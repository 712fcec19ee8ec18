"""What `engine.per_sample()` yields."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import torch

from ..errors import ArgumentError, UnsupportedError, WindowError
from ..gradients.param_index import Named, Select


@dataclass
class Pass:
    """One batch's part in one backward pass. A weight that it did not reach has no entry."""

    number: int  # of the forward pass
    size: int
    scale: float
    norms: dict[str, torch.Tensor] = field(default_factory=dict)
    dots: dict[str, torch.Tensor] = field(default_factory=dict)

    def add(self, name: str, norms: torch.Tensor, dots: torch.Tensor | None) -> None:
        self.norms[name] = norms
        if dots is not None:
            self.dots[name] = dots

    def table(self, kind: str, names: list[str], device: torch.device) -> torch.Tensor:
        """Of shape (names, samples)."""
        values, zeros = getattr(self, kind), torch.zeros(self.size, device=device)
        table = torch.stack([values.get(name, zeros) for name in names]) if names else zeros.new_empty(0, self.size)
        return (table / self.scale).float()


@dataclass
class Findings:
    """Filled by a capture."""

    model: torch.nn.Module
    selected: Named
    frozen: Collection[int]  # by id, selected or not
    with_dots: Collection[str] | None
    device: torch.device
    passes: list[Pass] = field(default_factory=list)
    problems: dict[str, str] = field(default_factory=dict)
    last_forward: int = -1
    forwards: dict[int, Any] = field(default_factory=dict)  # what the block's owner has noted of each

    def note_forward(self, note: Any) -> None:
        self.forwards.setdefault(self.last_forward, note)


class Samples:
    """One value for each of this rank's samples, in the order of the forward passes. No call communicates."""

    def __init__(self, findings: Findings, resolve: Callable[[Select], Named]) -> None:
        self._findings, self._resolve = findings, resolve
        self._name_of = {id(param): name for name, param in findings.selected.items()}
        self._weights = {name for name, param in findings.selected.items() if id(param) not in findings.frozen}

    def norms(self, select: Select = None) -> dict[str, torch.Tensor | None]:
        """By name, the L2 norm of each sample's gradient. A frozen parameter gives None."""
        names = self._names(select)
        weights = [name for name in names.values() if name in self._weights]
        rows = dict(zip(weights, self._table("norms", weights, "samples.norms()"), strict=True))
        return {asked: rows.get(name) for asked, name in names.items()}

    def global_norm(self, select: Select = None) -> torch.Tensor:
        """The L2 norm of each sample's gradient, over the selection."""
        weights = [name for name in self._names(select).values() if name in self._weights]
        return torch.linalg.vector_norm(self._table("norms", weights, "samples.global_norm()"), dim=0)

    def dot(self, select: Select = None) -> torch.Tensor:
        """The dot product of each sample's gradient with `against`, over the selected parameters that it has."""
        if (with_dots := self._findings.with_dots) is None:
            raise ArgumentError(
                "samples.dot() needs gradients to multiply with: engine.per_sample(against=probe.grads)."
            )
        weights = [name for name in self._names(select).values() if name in with_dots]
        if not weights:
            raise ArgumentError("`against` has no gradient for any of these parameters. Name them in engine.probe().")
        return self._table("dots", weights, "samples.dot()").sum(0)

    def _names(self, select: Select) -> dict[str, str]:
        """Our name for each name asked for. They differ for a tied weight."""
        if select is None:
            return {name: name for name in self._findings.selected}
        params = self._resolve(select)
        for name, param in params.items():
            if id(param) not in self._name_of and id(param) not in self._findings.frozen:
                raise ArgumentError(f"The block kept nothing for {name}. Name it in engine.per_sample(select).")
        return {name: self._name_of.get(id(param), name) for name, param in params.items()}

    def _table(self, kind: str, names: list[str], call: str) -> torch.Tensor:
        """Of shape (names, samples)."""
        findings = self._findings
        if troubled := [name for name in names if name in findings.problems]:
            raise UnsupportedError(self._explain(troubled))
        if not findings.passes:
            raise WindowError(
                f"{call} found no samples. Run both the engine's forward and backward inside the block, and enter a "
                "probe before the block, not inside it."
            )
        parts = sorted(findings.passes, key=lambda part: part.number)
        return torch.cat([part.table(kind, names, findings.device) for part in parts], 1)

    def _reason(self, name: str) -> str:
        path = name.rpartition(".")[0]
        kind = type(self._findings.model.get_submodule(path)).__name__
        owner = f"{kind} {path!r}" if path else f"the model, a {kind}"
        return f"{name} (in {owner}) has no per-sample gradient: {self._findings.problems[name]}"

    def _explain(self, troubled: list[str]) -> str:
        others = len(troubled) - 1
        shown = ", ".join(troubled[1:4]) + ", ..." * (others > 3)
        more = f" {others} more must be left out too: {shown}" * bool(others)
        return f"{self._reason(troubled[0])} Leave it out with `select`.{more}"
