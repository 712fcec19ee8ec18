"""Notices what the program has done to the model or the optimizer since `initialize`.

Note [Model changes]
The look at a window's start and before its update reads only what the host knows of each parameter. A change then
takes effect or gets an error. What a rank finds rides as one vote on the step's check, and the ranks compare notes only
when it differs from what they last found. Writes to weights need no look to take effect (Note [Written weights]), but
torch's count of them tells when only some ranks have written.
"""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch

from .._torch import version_of, without_function_modes
from ..comm.ops import Vote
from ..errors import RankMismatchError, UnsupportedError
from ..gradients.param_index import ParamIndex
from ..gradients.window import Contents, Window
from ..log import rank_listing
from ..reduction.layout import ShardLayout
from ..zero3.params import has_partition
from .adapter import EngineAdapter
from .stage import Stage

REBUILD = "Call engine.destroy(), and then initialize again with the same model and a new optimizer."


class Findings(NamedTuple):
    written: list[str]
    problem: str


class ModelChanges:
    """Owns what the parameters looked like at the last look. See Note [Model changes]."""

    def __init__(self, adapter: EngineAdapter, stage: Stage, window: Window, param_index: ParamIndex) -> None:
        self._adapter, self._stage, self._window, self._param_index = adapter, stage, window, param_index
        is_partitioned = any(map(has_partition, param_index.params.values()))
        self._embeddings = {
            name: module
            for name, module in adapter.module.named_modules()
            if is_partitioned and isinstance(module, torch.nn.Embedding)
        }
        self._rows = [module.num_embeddings for module in self._embeddings.values()]
        trains = bool(stage.masters.parts)
        self._trainable = {param: param.requires_grad for param in param_index.params.values() if trains}
        self._agreed: Findings | None = Findings([], "")
        self._whole: list[torch.Tensor] = []  # those with master weights, of which every rank has a copy
        self._versions: list[int] = []
        self._dtypes: list[torch.dtype] = []
        self._note_masters()

    def before_forward(self) -> None:
        """On stage 3 a resized embedding goes back to its old size, and forward may fail on that."""
        for (name, module), rows in zip(self._embeddings.items(), self._rows, strict=True):
            if module.num_embeddings != rows:
                raise UnsupportedError(
                    f"{name}.weight was resized from {rows} to {module.num_embeddings} rows, which ZeRO-3 cannot "
                    "follow. Resize before initialize. To keep what has been trained, save it with "
                    "engine.save_16bit_model(), call engine.destroy(), and load it into a new model."
                )
        if torch.is_grad_enabled() and self._window.phases.owns_grad() and not self._window.phases.has_pass():
            self.follow_optimizer()

    def before_backward(self) -> None:
        self.follow_optimizer()
        if not self._window.backwards and (problem := self._reshaped()):
            raise UnsupportedError(problem)

    def follow_optimizer(self) -> None:
        """Takes on the parameters that have been added to it, or unfrozen."""
        if self._stage.has_changed():
            self.add_layouts(self._stage.make_layouts())

    def add_layouts(self, layouts: list[ShardLayout]) -> None:
        for layout in () if self._window.is_open or not self._stage.masters.parts else layouts:
            layout.param.grad = None  # of earlier windows, in which nobody cleared it
        self._window.add(layouts)
        for layout in (layout for layout in layouts if layout.param.grad is not None):
            self._window.view.note_stray_gradient(layout)  # this rank's own, from the window's passes so far
        self._param_index.refresh()
        self._note_masters()

    def vote(self) -> tuple[Vote, Findings]:
        written = []
        if (versions := list(map(version_of, self._whole))) != self._versions:
            changed = zip(self._whole, self._versions, versions, strict=True)
            written = sorted(self._stage.masters.parts[param].layout.name for param, old, new in changed if old != new)
        findings = Findings(written, self._shared())
        return Vote.NONE if findings == self._agreed else Vote.HAS_MODEL_CHANGES, findings

    def settle(self, findings: Findings, votes: Vote) -> None:
        """After the check that carried the vote. It raises on all ranks or on none."""
        if Vote.HAS_MODEL_CHANGES in votes:
            self._agreed = None
            everyones = [Findings(*each) for each in self._window.comm.rank_sync.collect(findings)]
            if problem := max(each.problem for each in everyones):
                raise UnsupportedError(problem)
            if all(each.written == findings.written for each in everyones):
                self._agreed = findings
            else:
                self._check_same_values([set(each.written) for each in everyones])
        if findings.written:
            self.forget_writes()

    def forget_writes(self) -> None:
        self._versions = list(map(version_of, self._whole))

    @contextlib.contextmanager
    def in_checkpoint(self) -> Iterator[None]:
        """Around a save or a load. DeepSpeed takes `requires_grad` to say which parameters its optimizer has."""
        masters = self._stage.masters
        self.follow_optimizer()
        wanted = self._trainable | {part.layout.param: False for part in masters.late_parts()}
        is_read_later = self._adapter.saves_in_the_background()
        with masters.taken_over(is_read_later), self._stage.in_checkpoint(), contextlib.ExitStack() as undo:
            for param in [param for param, trains in wanted.items() if param.requires_grad != trains]:
                undo.callback(param.requires_grad_, param.requires_grad)
                param.requires_grad_(not param.requires_grad)
            yield

    def _note_masters(self) -> None:
        masters, known = self._stage.masters, len(self._whole)
        self._whole = [param for param in masters.parts if getattr(param, "ds_persist", True)]
        self._versions = self._versions + list(map(version_of, self._whole[known:]))
        self._dtypes = self._dtypes + [param.dtype for param in self._whole[known:]]
        self._kept_whole = [layout for layout in self._window.layouts if not has_partition(layout.param)]

    def _check_same_values(self, written_by: list[set[str]]) -> None:
        """A write on some ranks only is fine if it was taken back, as after evaluating an average of the weights."""
        comm, params = self._window.comm, self._param_index.params
        names = sorted(params.keys() & set.union(*written_by) - set.intersection(*written_by))
        names = [name for name in names if self._stage.group_of(params[name]).size == comm.group.size]
        sums = comm.rank_sync.collect([_checksum(params[name]) for name in names])
        for position, name in enumerate(names):
            if len({each[position] for each in sums}) > 1:
                writers = [rank for rank, own in zip(comm.group.ranks, written_by, strict=True) if name in own]
                raise RankMismatchError(
                    f"{name} was written on {rank_listing(writers)} only, and each rank keeps a part of it. "
                    "Call engine.grads.discard(), and write the same values on every rank."
                )

    def _reshaped(self) -> str:
        for layout in self._kept_whole:
            if layout.param.shape != layout.shape and layout.param.requires_grad:
                change = f"from {tuple(layout.shape)} to {tuple(layout.param.shape)}"
                return f"{layout.name} has changed its shape {change} since initialize. {REBUILD}"
        for param, dtype in zip(self._whole, self._dtypes, strict=True):
            if param.dtype != dtype:
                name = self._stage.masters.parts[param].layout.name
                return f"{name} has been cast from {dtype} to {param.dtype} since initialize. {REBUILD}"
        with without_function_modes():  # torch would look for an override at each attribute of a lazy parameter
            wide = next((each for each in self._window.layouts if each.param.dtype is torch.float64), None)
        if wide is not None and self._window.comm.kernels.native:
            return f"{wide.name} is now float64, which the kernels that initialize chose do not take. {REBUILD}"
        return ""

    def _shared(self) -> str:
        for other in self._adapter.optimizer_sharers():
            if other.window is not None and other.window.contents is Contents.UNREDUCED:
                return (
                    "Two engines share this optimizer, so its step would apply the other's gradients before they are "
                    "reduced. Give each engine an optimizer of its own."
                )
        return ""


def _checksum(param: torch.Tensor) -> str:
    values = param.detach().reshape(-1).float()
    return repr([(piece.sum().item(), piece.norm().item()) for piece in values.tensor_split(8)])
