"""The program's optimizer, on master weights that lie in shards. It keeps its parameters, groups and methods."""

import collections
import contextlib
import functools
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch

from .._torch import note_step
from ..comm.context import CommContext
from ..comm.ops import Kind, Op
from ..patching import Patches
from . import checkpoint, known
from .flat_state import FlatState
from .masters import Masters, Part
from .nested import tensors_in
from .shard_step import Gradients, KernelStep, OwnStep
from .state_view import ParamState, StateAccess, StateView, plain
from .substitutes import Substitutes
from .sweep import Sweep
from .tree import OptimizerTree
from .whole import WholeOptimizer

_MODES = {"train": True, "eval": False}  # a schedule-free optimizer moves the weights in these methods


class ShardedOptimizer:
    """Owns the way of stepping and its state, and knows which group each parameter was in at the last look.

    `whole` steps whole parameters. Otherwise `flat_state` has the state, and each parameter's shard is stepped.
    """

    whole: WholeOptimizer | None = None
    flat_state: FlatState | None = None

    def __init__(
        self,
        tree: OptimizerTree,
        masters: Masters,
        comm: CommContext,
        wants_whole: bool,
        in_one_call: bool,
        shape_of: Callable[[torch.Tensor], torch.Size],
    ) -> None:
        self._shape_of = shape_of
        self.tree, self.optimizer, self.masters, self._comm = tree, tree.root, masters, comm
        self.sweep = Sweep(masters, comm)
        self.own_methods: dict[str, Any] = {
            name: getattr(tree.root, name, None) for name in ("step", "load_state_dict", *_MODES)
        }
        self._adam, self._quantizes = known.Adam.of(tree.root), known.quantizes(tree.root)
        self._tables = {path: member.state for path, member in tree.members.items() if "state" in vars(member)}
        self.access = StateAccess(masters, comm, list(self._tables), self.group_of)
        self._views: dict[str, StateView] = {}
        self._members: list[list[int]] = []  # of each group, by id
        self._groups: dict[torch.Tensor, int] = {}
        self._in_groups = 0  # a bit set, by the layouts' indices
        self._placed: set[torch.Tensor] = set()
        self._due: Callable[[], None] | None = None
        self._lay_out(wants_whole, in_one_call)

    @property
    def way(self) -> str:
        """Completes "the optimizer steps"."""
        if self.whole is not None:
            return "on whole parameters"
        return "in our kernel" if isinstance(self._stepper, KernelStep) else "on each parameter's shard"

    def take_over(self, patches: Patches, update: Callable[[Any], Any], around: Callable[[], Any]) -> None:
        """From now on the optimizer's `state` is ours. `update` is for a call of `step` by the program.

        `around()` is a block in which the weights may change.
        """
        optimizer, self._is_open = self.optimizer, True
        patches.on_undo(lambda: setattr(self, "_is_open", False))
        self._around = around
        for path, member in self.tree.members.items():
            if path in self._tables:
                others = functools.partial(self._table_of, path)
                member.state = self._views[path] = StateView(self.access, path, others, self._is_substitute)
        self.look()

        def step(closure: Any = None) -> Any:
            due, self._due = self._due, None
            return due() if due else update(closure)

        methods: dict[str, Callable[..., Any]] = {"step": step, "load_state_dict": self._load_state_dict}
        methods |= {name: functools.partial(self._set_mode, name) for name in _MODES if self.own_methods[name]}
        for name, method in methods.items():
            patches.set(optimizer, name, self._bound(self.own_methods[name], method))
        with contextlib.suppress(AttributeError):  # a class that only wraps others has no hooks
            patches.add_hook(optimizer.register_state_dict_post_hook(_with_plain_tables, prepend=True))

    def load_flat_state(
        self, states: Mapping[Part, dict[str, Any]], uncut: Mapping[int, dict[str, Any]], others: Mapping[Any, Any]
    ) -> None:
        """From a checkpoint. Of `others`, those with a string for a key count."""
        assert self.flat_state is not None
        groups = {part.layout.param: self.group_of(part) for part in self.masters.parts.values()}
        if self.flat_state.counts is not None:  # Apex counts in the group
            for part, entries in states.items():
                entries.update(
                    {"step": self.group_of(part).get("step", 0)} if entries and "step" not in entries else {}
                )
        with self.access.changing():
            self.access.let_go_of_all()
            self.flat_state.load(states, uncut, groups)
        self.look()
        self.other_state().update({key: value for key, value in others.items() if isinstance(key, str)})

    def load_whole_state(self, saved: checkpoint.Saved) -> None:
        assert self.whole is not None
        with self.access.changing():
            self.access.let_go_of_all()
            checkpoint.load(self.whole, saved)

    def other_state(self) -> dict[Any, Any]:
        """What the optimizer keeps in its `state` for no parameter that we step."""
        return self.substitutes.state_of()

    def become_flat(self) -> None:
        self.access.let_go_of_all()
        self._lay_out(wants_whole=False, in_one_call=False)
        self.look()

    # Following the program

    def untrained(self) -> list[torch.Tensor]:
        """The optimizer's parameters that want to be trained and have no master weights."""
        if self._read_members() != self._members:
            self.look()
        return [param for param in self.without_masters if param.requires_grad]

    def look(self) -> None:
        """Catches up with the optimizer's groups, and with the parameters that have master weights."""
        parts, optimizer = self.masters.parts, self.optimizer
        self._members = self._read_members()
        self._groups = {p: number for number, group in enumerate(optimizer.param_groups) for p in group["params"]}
        self.without_masters = [param for param in self._groups if param not in parts and self._shape_of(param).numel()]
        self._in_groups = sum(1 << parts[param].layout.index for param in self._groups if param in parts)
        new = [part for param, part in parts.items() if param not in self._placed]
        self._placed.update(parts)
        if self.whole is not None:
            self.whole.add([part.layout for part in new])
            self._batches = self.sweep.plan(dict.fromkeys(parts, 0), None)
        else:
            assert self.flat_state is not None
            self.flat_state.make_room(max(part.layout.index for part in parts.values()) + 1)
            self._stepper.plan(self._groups)
        self._take_over_states(new)

    def catch_up(self) -> None:
        """On all ranks. Follows `optimizer.state = ...`, and changes to the groups."""
        if self._read_members() != self._members:
            self.look()
        for path, view in self._views.items():
            if (given := self.tree.members[path].state) is not view:
                self.tree.members[path].state = view
                if not isinstance(given, StateView) or given.access is not self.access:
                    view.assign(given, "all parameters")

    def group_of(self, part: Part) -> dict[str, Any]:
        number = self._groups.get(part.layout.param)
        return {} if number is None else self.optimizer.param_groups[number]

    def state_tensors(self) -> list[torch.Tensor]:
        """All of the state that this rank has."""
        return [tensor for _, tensor in tensors_in(list(self.access.states.tensors()))]

    # Stepping

    def step(self, grads: Gradients) -> None:
        """Goes through the optimizer's `step`, and so through whatever has been wrapped around that."""
        self._due = functools.partial(self._run, "step", grads._replace(used=grads.used & self._in_groups))
        try:
            self.optimizer.step()
        finally:
            self._due = None
        note_step(self.optimizer)

    def write_weights(self) -> None:
        """Sets the model's weights from the masters, on all ranks."""
        with torch.no_grad(), self._around():
            self.sweep.run(self.sweep.plan(dict.fromkeys(self.masters.parts, 0), None), self.sweep.write)

    def _run(self, name: str, grads: Gradients | None) -> None:
        method = self.own_methods[name]
        with torch.no_grad(), self._around(), self.access.changing():
            if self.whole is not None:
                self.sweep.run(self._batches, self.sweep.take_written, writes=False)
                try:
                    self.whole.run(method, self.masters, grads)
                finally:
                    self.sweep.run(self._batches, self.sweep.write)
            elif isinstance(self._stepper, OwnStep):
                self._stepper.run(method, grads)
            elif grads is not None:
                self._stepper.step(grads)

    def _set_mode(self, name: str) -> None:
        """Trainer calls `train` before each step."""
        if any(group.get("train_mode") is not _MODES[name] for group in self.optimizer.param_groups):
            self._comm.rank_sync.require_all(Op(Kind.READ, f"optimizer.{name}()"))
            self.catch_up()
            self._run(name, None)

    # The state

    def _lay_out(self, wants_whole: bool, in_one_call: bool) -> None:
        masters, tables = self.masters, self._tables
        if self._views:  # all that they hold belongs to another layout
            tables = self._tables = {path: collections.defaultdict(dict) for path in tables}
        self._placed.clear()
        if wants_whole:
            self.substitutes = Substitutes(self.tree, tables)
            arguments = self._comm.rank_sync, masters.flats[0].device, self._comm.bucket_size, in_one_call
            self.access.states = self.whole = WholeOptimizer(self.tree, self.substitutes, *arguments)
            return
        self.substitutes, self.whole = Substitutes(self.tree, dict.fromkeys(tables, next(iter(tables.values())))), None
        adam = self._adam if all(flat.dtype == torch.float32 for flat in masters.flats) else None
        state = FlatState(masters, adam is not None, adam is not None and adam.counts_in_tensors, self._quantizes)
        self.access.states = self.flat_state = state
        self._stepper: KernelStep | OwnStep = (
            OwnStep(self.tree, self.substitutes, state, self.sweep, masters, self._comm, in_one_call)
            if adam is None
            else KernelStep(self.optimizer, adam, state, self.sweep, self._comm)
        )

    def _take_over_states(self, parts: list[Part]) -> None:
        """What the optimizer had for them before. From a partitioned parameter its constructor has made nothing."""
        for path, table in self._tables.items():
            for part in (part for part in parts if isinstance(table.get(part.layout.param), Mapping)):
                entries = dict(table.pop(part.layout.param))
                if all(tensor.numel() for _, tensor in tensors_in(entries)):
                    for key, value in entries.items():
                        self.access.states.check(part, key, value)
                        self.access.states.put(part, path, key, plain(value), self.group_of(part))

    def _load_state_dict(self, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        """The optimizer loads it for fp32 tensors on the host, or it would round the state and move it all at once."""
        self.catch_up()
        nothing, members = torch.empty((), dtype=torch.float32, device="cpu"), self.tree.members
        blanks = {param: nothing.expand(part.layout.shape) for param, part in self.masters.parts.items()}
        groups = {path: list(member.param_groups) for path, member in members.items()}
        with self.tree.showing({param: blanks.get(param, param) for param in self._groups}):
            try:
                for path in self._views:
                    members[path].state = collections.defaultdict(dict)
                before = {path: members[path].state for path in self._views}
                result = self.own_methods["load_state_dict"](state_dict, *args, **kwargs)
                loaded = {path: members[path].state for path in before if members[path].state is not before[path]}
                params = {blank: param for param, blank in blanks.items()}
                for path, table in loaded.items():
                    self._views[path].assign({params.get(k, k): v for k, v in table.items()}, "a state_dict")
                for path, member in members.items():  # schedulers and the members share the groups, so those stay
                    for group, new in zip(groups[path], member.param_groups, strict=True):
                        group.update(new)
            finally:
                for path, member in members.items():
                    vars(member).update({"param_groups": groups[path]} if "param_groups" in vars(member) else {})
                    vars(member).update({"state": self._views[path]} if path in self._views else {})
        return result

    def _bound(self, own: Any, ours: Callable[..., Any]) -> Any:
        """A method, because a scheduler takes the function out of one."""

        @functools.wraps(own, assigned=("__name__", "__doc__"))
        def method(optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
            return (ours if self._is_open and not self.substitutes.are_shown else own)(*args, **kwargs)

        return types.MethodType(method, self.optimizer)

    def _table_of(self, path: str) -> dict[Any, Any]:
        return self.substitutes.state_of(path)

    def _is_substitute(self, key: Any) -> bool:
        return isinstance(key, torch.Tensor) and key not in self._groups

    def _read_members(self) -> list[list[int]]:
        return [list(map(id, group["params"])) for group in self.optimizer.param_groups]


def _with_plain_tables(optimizer: Any, state_dict: dict[str, Any]) -> None:
    states = state_dict.get("state", {})
    states.update({key: state.copy() for key, state in states.items() if isinstance(state, ParamState)})
