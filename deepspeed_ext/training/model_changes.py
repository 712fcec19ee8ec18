"""Notices what the program has done to the model or the optimizer since `initialize`.

Note [Model changes]
The look at a window's start and before its update reads only what the host knows of each parameter: its shape, type,
address, `requires_grad` and torch's count of writes. A change then takes effect or gets an error. What a rank finds
rides as one vote on the step's check, and the ranks compare notes only when it differs from what they last found.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from .._torch import version_of, without_subclass_functions
from ..comm.ops import Vote
from ..errors import RankMismatchError, UnsupportedError
from ..gradients.param_index import ParamIndex
from ..gradients.window import Contents, Window
from ..log import WarnOnce, listing, rank_listing
from ..optim.masters import Part
from ..zero3 import disk
from ..zero3.params import full_shape, has_partition, is_gathered_by_user, is_partitioned
from ..zero3.watched_parameters import was_only_parametrized
from . import idle_groups
from .adapter import EngineAdapter
from .stage import Stage

REBUILD = "Call engine.destroy(), and then initialize again with the same model and a new optimizer."


class Findings(NamedTuple):
    frozen: list[int]  # layouts that were so in every backward pass of the window
    written: list[str]
    problem: str


class ModelChanges:
    """Owns what the parameters looked like at the last look. See Note [Model changes]."""

    def __init__(
        self, adapter: EngineAdapter, stage: Stage, window: Window, param_index: ParamIndex, given: list[torch.Tensor]
    ) -> None:
        """`given` are the parameters that the optimizer had before DeepSpeed took it."""
        self._adapter, self._stage, self._window, self._warn = adapter, stage, window, WarnOnce()
        self._param_index = param_index
        trained = stage.masters.parts
        self._trained = {layout.index: layout.param for layout in window.layouts if layout.param in trained}
        self._given = set(given)
        self._left_out = [param for param in given if param not in trained and full_shape(param).numel()]
        # On stage 3 a frozen weight has a second copy too: its partition.
        partitioned = [param for param in param_index.params.values() if has_partition(param)]
        self._copied: list[Any] = partitioned or list(self._trained.values())
        self._embeddings = {
            name: module
            for name, module in adapter.module.named_modules()
            if partitioned and isinstance(module, torch.nn.Embedding)
        }
        self._rows = [module.num_embeddings for module in self._embeddings.values()]
        self._trainable = {param: param.requires_grad for param in param_index.params.values() if trained}
        self._dtypes = [param.dtype for param in self._trained.values()]
        self._groups = len(adapter.basic_optimizer.param_groups) if adapter.basic_optimizer else 0
        self._group_sizes: list[int] = []
        self._frozen: set[int] | None = None  # None before the window's first backward pass
        self._written: set[str] = set()
        self._ahead_of_masters: set[torch.Tensor] = set()  # written, and not yet taken over
        self._agreed: Findings | None = Findings([], [], "")
        self._frozen_everywhere: list[torch.Tensor] = []
        self._marks = self._read_marks()

    def before_forward(self) -> None:
        """On stage 3. There a resized embedding goes back to its old size, and forward may fail on that."""
        self._note_writes_to_partitions()
        for (name, module), rows in zip(self._embeddings.items(), self._rows, strict=True):
            if module.num_embeddings != rows:
                raise UnsupportedError(
                    f"{name}.weight was resized from {rows} to {module.num_embeddings} rows, which ZeRO-3 cannot "
                    "follow. Resize before initialize. To keep what has been trained, save it with "
                    "engine.save_16bit_model(), call engine.destroy(), and load it into a new model."
                )

    def before_backward(self) -> None:
        if not self._window.backwards:
            if problem := self._reshaped() or self._added():
                raise UnsupportedError(problem)
            self._note_writes()
            self._frozen = None
        self._frozen = self._frozen_now() if self._frozen is None else self._frozen & self._frozen_now()

    def vote(self) -> tuple[Vote, Findings]:
        problem = self._added() or self._unfrozen() or self._shared()
        self.take_over_writes()
        frozen = self._frozen_now() if self._frozen is None or not self._window.backwards else self._frozen
        self._window.take_back()
        findings = Findings(sorted(frozen | self._window.view.withheld()), sorted(self._written), problem)
        return Vote.NONE if findings == self._agreed else Vote.HAS_MODEL_CHANGES, findings

    def settle(self, findings: Findings, votes: Vote) -> None:
        """After the check that carried the vote. It raises on all ranks or on none."""
        if Vote.HAS_MODEL_CHANGES in votes:
            self._agreed = None
            everyones = [Findings(*each) for each in self._window.comm.rank_sync.collect(findings)]
            if problem := max(each.problem for each in everyones):
                raise UnsupportedError(problem)
            self._frozen_everywhere = [
                self._trained[index] for index in set.intersection(*(set(each.frozen) for each in everyones))
            ]
            if all(each.written == findings.written for each in everyones):
                self._agreed = findings
            else:
                self._check_same_values([set(each.written) for each in everyones])
        self._written.clear()

    def holding_frozen(self) -> contextlib.AbstractContextManager[object]:
        return self._stage.holding_still(self._frozen_everywhere)

    @contextlib.contextmanager
    def without_added_groups(self) -> Iterator[None]:
        """DeepSpeed's `destroy` fails on them."""
        groups = getattr(self._adapter.basic_optimizer, "param_groups", []) if self._adapter.is_wrapped else []
        added = dict(list(enumerate(groups))[self._groups :])
        with idle_groups.hidden(added, self._adapter.basic_optimizer) if added else contextlib.nullcontext():
            yield

    @contextlib.contextmanager
    def frozen_as_at_start(self) -> Iterator[None]:
        """DeepSpeed's checkpoints take `requires_grad` to say which parameters its optimizer has."""
        changed = [param for param, was_trainable in self._trainable.items() if param.requires_grad != was_trainable]
        with contextlib.ExitStack() as undo:
            for param in changed:
                undo.callback(param.requires_grad_, param.requires_grad)
                param.requires_grad_(not param.requires_grad)
            yield

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        try:
            with self.frozen_as_at_start():
                yield
        except BaseException:
            if self._adapter.zero_stage == 3:  # DeepSpeed's load writes to the empty weights, which loses nothing
                self._marks = [(new[0], old[1]) for old, new in zip(self._marks, self._read_marks(), strict=True)]
            raise

    def forget_writes(self) -> None:
        """A checkpoint has set both copies."""
        self._marks = self._read_marks()
        self._written.clear()
        self._ahead_of_masters.clear()

    @torch.no_grad()
    def take_over_writes(self) -> None:
        """Copies the program's writes into the master weights, without communicating."""
        self._note_writes()
        self._stage.masters.take_over(self._ahead_of_masters, _own_elements)
        self._ahead_of_masters.clear()

    @torch.no_grad()
    def _note_writes(self) -> None:
        """The master weights wait for the update, so that a write that is taken back costs them no digits."""
        if (marks := self._read_marks()) == self._marks:
            return
        masters, moved = self._stage.masters, []
        names = {param: name for name, param in self._param_index.params.items()}
        for position, (param, old, new) in enumerate(zip(self._copied, self._marks, marks, strict=True)):
            if old == new:
                continue
            name = names.get(param, "")
            if hasattr(param, "ds_id"):
                if is_gathered_by_user(param):  # the block's end decides what becomes of the write
                    marks[position] = old
                    continue
                if old[0] != new[0] and old[1] == new[1] and not was_only_parametrized(param, since=old[0]):
                    self._write_to_partition(name, param)
                self._ahead_of_masters.add(param)
            elif param.numel() >= masters.parts[param].layout.stop:  # else it is resized or offloaded
                self._ahead_of_masters.add(param)
                self._written.add(name)
                moved += [param] if old[1] != new[1] else []
        self._stage.return_to_flat_buffer(moved)
        self._marks = self._read_marks() if not any(map(is_gathered_by_user, self._copied)) else marks

    def _note_writes_to_partitions(self) -> None:
        """Comes before forward makes weights whole, because a later write to one of those must be told apart."""
        for position, (param, new) in enumerate(zip(self._copied, self._read_marks(), strict=True)):
            if new[1] != self._marks[position][1] and not is_gathered_by_user(param):
                self._marks[position] = new
                self._ahead_of_masters.add(param)

    def _read_marks(self) -> list[tuple[int, object]]:
        """Each parameter's count of writes, and where it lies: in which partition's version, or at which address."""
        if self._adapter.zero_stage == 3:
            with without_subclass_functions():
                return [
                    (version_of(p) + (not p.is_contiguous() and not is_partitioned(p)), version_of(p.ds_tensor))
                    for p in self._copied
                ]
        return [(version_of(param), (param.data_ptr(), param.stride())) for param in self._copied]

    def _write_to_partition(self, name: str, param: Any) -> None:
        if is_partitioned(param) or not param.ds_persist:
            if self._stage.group_of(param).rank * param.ds_tensor.ds_numel >= param.ds_numel:
                return  # this rank has only padding, which `GatheredParameters` need not write
            return self._warn(
                f"a write to {name} is lost, because ZeRO-3 has it partitioned. Write inside `with "
                "deepspeed.zero.GatheredParameters(params, modifier_rank=0):` on every rank, or set "
                '"gather_on_use": true.',
                key="lost",
            )
        with without_subclass_functions():
            param.data = param.data.contiguous()
            disk.write_back(param, param)
        self._written.add(name)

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

    def _frozen_now(self) -> set[int]:
        with without_subclass_functions():
            return {index for index, param in self._trained.items() if not param.requires_grad}

    def _name(self, param: torch.Tensor) -> str:
        names = (name for name, other in self._adapter.module.named_parameters() if other is param)
        return next(names, "a parameter outside the model")

    def _reshaped(self) -> str:
        if self._adapter.zero_stage == 3:
            return ""
        for layout in self._window.layouts:
            if layout.param.shape != layout.shape and layout.param.requires_grad:
                change = f"from {tuple(layout.shape)} to {tuple(layout.param.shape)}"
                return f"{layout.name} has changed its shape {change} since initialize. {REBUILD}"
        for param, dtype in zip(self._trained.values(), self._dtypes, strict=True):
            if param.dtype != dtype:
                return f"{self._name(param)} has been cast from {dtype} to {param.dtype} since initialize. {REBUILD}"
        return ""

    def _added(self) -> str:
        optimizer = self._adapter.basic_optimizer
        if optimizer is None or not self._adapter.is_wrapped:
            return ""
        if (sizes := [len(group["params"]) for group in optimizer.param_groups]) != self._group_sizes:
            models = set(self._adapter.module.parameters()) - self._given
            added = [
                self._name(param)
                for number, group in enumerate(optimizer.param_groups)
                for param in group["params"]
                if number >= self._groups or param in models
            ]
            if added:
                return (
                    f"{listing(added, most=3)} joined the optimizer after initialize, which has fixed what it trains. "
                    f"{REBUILD} {_FREEZE_LATER}"
                )
            self._group_sizes = sizes
        return ""

    def _unfrozen(self) -> str:
        """Only one that has a gradient misses anything."""
        for param in self._left_out:
            if param.grad is not None and param.requires_grad and param.grad.any():
                return (
                    f"{self._name(param)} was frozen at initialize, so the optimizer has no place for it and it cannot "
                    f"train now. {REBUILD} {_FREEZE_LATER}"
                )
        return ""

    def _shared(self) -> str:
        for other in self._adapter.optimizer_sharers():
            if other.window is not None and other.window.contents is Contents.UNREDUCED:
                return (
                    "Two engines share this optimizer, so its step would apply the other's gradients before they are "
                    "reduced. Give each engine an optimizer of its own."
                )
        return ""


_FREEZE_LATER = "Or have it in the optimizer and trainable at initialize, and freeze it right afterwards."


def _own_elements(part: Part) -> torch.Tensor:
    param, start, stop = part.layout.param, part.layout.start, part.layout.stop
    return disk.partition_of(param)[: stop - start] if has_partition(param) else param.reshape(-1)[start:stop]


def _checksum(param: torch.Tensor) -> str:
    values = param.detach().reshape(-1).float()
    return repr([(piece.sum().item(), piece.norm().item()) for piece in values.tensor_split(8)])
