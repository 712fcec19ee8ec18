"""What DeepSpeed's `safe_get_*` and `safe_set_*` come to. A *local* tensor is a rank's padded chunk at stage 3."""

import functools
from collections.abc import Iterable
from typing import Any

import torch

from ...errors import ArgumentError
from ...gradients.window import Contents
from ...optim.masters import Part
from ...optim.state_view import Shard, plain
from ...reduction.gather import gather_one
from ...zero3.params import has_partition, is_partitioned
from .base import WrappedStage


class _NoSuchState(ArgumentError, KeyError):
    """DeepSpeed raises a `KeyError` at stage 3, and a `ValueError` below."""

    __str__ = ArgumentError.__str__


class SafeAccess:
    """It has no state of its own. Each call takes a parameter that has master weights."""

    def __init__(self, stage: WrappedStage) -> None:
        self._stage, self._masters, self._window = stage, stage.masters, stage.links.window

    def link(self, params: Iterable[torch.Tensor]) -> None:
        """Stage 3 asks its optimizer instead."""
        methods: dict[str, Any] = {"get_full_hp_param": self.get, "get_full_hp_grad": self.get_grad}
        methods |= {"set_full_hp_param": self.set, "set_full_hp_grad": self.set_grad}
        for param in (param for param in params if not hasattr(param, "ds_id")):
            vars(param).setdefault("_hp_mapping", None)
            for name, method in methods.items():
                self._stage.patches.set(param, name, functools.partial(method, param))
            self._stage.patches.on_undo(functools.partial(self._unlink, param))

    def _unlink(self, param: torch.Tensor) -> None:
        """With the mapping that DeepSpeed leaves, its `safe_*` calls would return zeros. A later engine's stays."""
        if getattr(vars(param).get("get_full_hp_param"), "func", None) == self.get:
            vars(param).pop("_hp_mapping", None)

    def get(self, param: torch.Tensor, optim_state_key: str | None = None) -> torch.Tensor:
        part, device = self._masters.parts[param], self._window.comm.device
        if optim_state_key is not None:
            return plain(self._state(part, optim_state_key)).to(device, copy=True)
        return gather_one(part.layout, self._own_masters(part), device)

    def get_local(self, param: torch.Tensor, key: str | None) -> torch.Tensor:
        part, access = self._masters.parts[param], self._stage.sharded.access
        if key is None:
            own = self._own_masters(part)
        elif self._is_cut_alike(part, key):
            with access.states.shard(part, "", key, False, torch.float32) as shard:
                own = shard.clone()
        else:
            whole, group = self.get(param, key).flatten(), part.layout.group
            return group.own_row(torch.nn.functional.pad(whole, (0, -len(whole) % group.size)))
        return torch.nn.functional.pad(own, (0, part.layout.chunk - len(own))).to(self._window.comm.device)

    @torch.no_grad()
    def set(self, param: torch.Tensor, value: torch.Tensor, optim_state_key: str | None = None) -> None:
        part, value = self._masters.parts[param], plain(value)
        if optim_state_key is not None:
            state = self._state(part, optim_state_key)
            state.copy_(_shaped(value, state.shape))
            return
        self._set_weights(part, _shaped(value, part.layout.shape).reshape(-1), 0)

    @torch.no_grad()
    def set_local(self, param: torch.Tensor, value: torch.Tensor, key: str | None) -> None:
        part, access, value = self._masters.parts[param], self._stage.sharded.access, plain(value).flatten()
        if key is None:
            self._set_weights(part, _shaped(value, [part.layout.chunk])[: part.numel], part.layout.start)
        elif self._is_cut_alike(part, key):
            with access.states.shard(part, "", key, True, torch.float32) as shard:
                shard.copy_(_shaped(value, [part.layout.chunk])[: part.numel])
        else:
            state, chunks = self._state(part, key), part.layout.group.stack(value.to(self._window.comm.device))
            state.copy_(chunks.flatten()[: state.numel()].view(state.shape))

    def get_grad(self, param: torch.Tensor) -> torch.Tensor:
        """With the loss scale, as in DeepSpeed."""
        layout, device = self._window.layout_of[id(param)], self._window.comm.device
        if layout.replicated:
            return self.store(param).to(device, torch.float32, copy=True)
        return gather_one(layout, self.store(param)[: layout.stop - layout.start], device).float()

    @torch.no_grad()
    def set_grad(self, param: torch.Tensor, value: torch.Tensor) -> None:
        layout = self._window.layout_of[id(param)]
        value = _shaped(plain(value), layout.shape)
        self.set_local_grad(param, value if layout.replicated else value.reshape(-1)[layout.start : layout.stop])

    @torch.no_grad()
    def set_local_grad(self, param: torch.Tensor, value: torch.Tensor) -> None:
        layout, store, reduced = self._window.layout_of[id(param)], self._store(param), self._window.reducer.reduced
        numel = layout.numel if layout.replicated else layout.stop - layout.start
        store.view(-1)[:numel].copy_(value.reshape(-1)[:numel] / reduced.factor)
        self._window.changes += 1
        if self._window.is_open:
            reduced.set_used([layout])

    def store(self, param: torch.Tensor) -> torch.Tensor:
        """A copy, if the program has clipped it."""
        store, factor = self._store(param), self._window.reducer.reduced.factor
        return store if factor == 1 else store * factor

    def _store(self, param: torch.Tensor) -> torch.Tensor:
        """Stage 3 still has the last window's after the update."""
        window, layout = self._window, self._window.layout_of[id(param)]
        window.reducer.reduced.is_exposed = True
        is_local = window.contents is Contents.UNREDUCED and layout.replicated and layout in self._stage.stores
        if not window.reducer.reduced.filled([layout]) and not hasattr(param, "ds_id") and not is_local:
            raise ArgumentError("Gradients are only available immediately after backward and before engine step")
        self._stage.allocate()
        return self._stage.stores[layout]

    def _own_masters(self, part: Part) -> torch.Tensor:
        if getattr(param := part.layout.param, "ds_persist", False):
            fetcher = self._stage.optimizer.parameter_offload.fetcher
            fetcher.persistent.keep_writes([fetcher.gatherer.of[param]])
        with self._masters.in_memory(part.flat, write=False):
            return self._masters.merged(part)

    def _set_weights(self, part: Part, values: torch.Tensor, first: int) -> None:
        """`values` are the elements from `first` on. The model gets them too, or they would count as overwritten."""
        param, own = part.layout.param, values[part.layout.start - first :][: part.numel]
        with self._masters.in_memory(part.flat):
            own = part.of(self._masters.flats[part.flat]).copy_(own).clone()
        if has_partition(param):
            with self._masters.editing_weight(part) as partition:
                partition[: part.numel].copy_(own)
        if not is_partitioned(param):
            param.data.view(-1)[first : first + len(values)].copy_(values.to(own.dtype))
        if has_partition(param):
            self._stage.optimizer.parameter_offload.fetcher.note_stored(param, len(values) == part.layout.numel)

    def _state(self, part: Part, key: str) -> torch.Tensor:
        found = (
            member.state.get(part.layout.param, {}).get(key) for member in self._stage.sharded.tree.members.values()
        )
        if (state := next((value for value in found if isinstance(value, torch.Tensor)), None)) is None:
            raise _NoSuchState(
                f"The optimizer's state of {part.layout.name} has no tensor named {key!r}. Most have none before the "
                "parameter's first step."
            )
        return state

    def _is_cut_alike(self, part: Part, key: str) -> bool:
        state = self._stage.sharded.flat_state
        described = state.describe(part, "").get(key) if state else None
        return isinstance(described, Shard) and described.is_readable


def _shaped(value: torch.Tensor, shape: Any) -> torch.Tensor:
    if value.numel() != (numel := torch.Size(shape).numel()):
        raise ArgumentError(f"The parameter has {numel} elements, and the value has {value.numel()}.")
    return value.reshape(shape)
