"""The reading half of `engine.grads`, which probes offer too. Reading never changes the window."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from ..errors import ArgumentError, UnsupportedError, WindowError
from ..reduction.bucket import Bucket, fill_buckets
from ..reduction.gather import gather_buckets, start_gather
from ..reduction.reducer import local_gradients
from ..reduction.slot import Slot
from . import export
from .calls import agree_on_call, name_arguments
from .selection import Catalog, Named, Param, Select
from .statistics import NO_ELEMENTS, GradStats, combine, grad_stats, measure
from .storage import full_shape
from .window import Window


class Shard(NamedTuple):
    """`values` are the elements of the flattened gradient from `offset` on."""

    values: torch.Tensor
    offset: int


class Request(NamedTuple):
    """A call that all ranks have agreed on."""

    params: Named
    slots: dict[str, Slot]  # frozen and empty parameters have none
    unsynced: bool  # some rank holds unreduced gradients
    details: list[Any]


class GradientReader:
    """Gradients in fp32 and the parameter's true shape, neither loss-scaled nor clipped.

    Every rank must make the same calls, with the same arguments.
    """

    def __init__(self, window: Window, catalog: Catalog, label: str) -> None:
        self._window, self._catalog, self._label = window, catalog, label
        self._wiring = window.wiring
        # A batch is in memory twice while it is unflattened, and the caller may still hold some of the last one.
        self._batch_size = max(min(self._wiring.bucket_size // 4, 1 << 26), 1)

    def full(self, param: Param, dst: int | None = None) -> torch.Tensor | None:
        """The whole gradient, on every rank or on global rank `dst` alone. None for a frozen parameter."""

        def choose() -> Named:
            if dst is not None and not (isinstance(dst, int) and 0 <= dst < torch.distributed.get_world_size()):
                raise ArgumentError(f"dst must be a rank below {torch.distributed.get_world_size()}, not {dst!r}.")
            return dict([self._catalog.one(param)])

        request = self._request("full", choose, "" if dst is None else f", dst={dst}")
        ((_, grad),) = self._wholes(request, lambda ranks: dst)
        return grad if dst in (None, torch.distributed.get_rank()) else None

    def items(self, select: Select = None) -> Iterator[tuple[str, torch.Tensor | None]]:
        """Yield `(name, whole gradient)`, gathering one batch at a time."""
        return self._wholes(self._request("items", lambda: self._select(select)), resumable="items")

    def shard(self, param: Param) -> Shard | None:
        """This rank's part. The ranks' parts tile the gradient. Once that is reduced, any rank may ask alone."""
        self._check_readable(f"{self._label}.shard()")
        if self._window.unsynced:
            request = self._request("shard", lambda: dict([self._catalog.one(param)]))
        else:
            params = dict([self._catalog.one(param)])
            request = Request(params, self._slots_for(params), False, [])
        for slot in request.slots.values():
            (part,) = self._parts(Bucket([slot]), request.unsynced)
            return Shard(self._unscaled(part), slot.start)
        grad = self._without_slot(*request.params.values())
        return None if grad is None else Shard(grad.flatten(), 0)

    def norms(self, select: Select = None) -> dict[str, float | None]:
        """Each gradient's L2 norm, by name."""
        request = self._request("norms", lambda: self._select(select))
        rows, scale = self._measure(request, detailed=False), self._window.storage.loss_scale()
        return {
            name: math.sqrt(rows[name][0]) / scale if name in rows else 0.0 if self._has_gradient(param) else None
            for name, param in request.params.items()
        }

    def stats(self, select: Select = None) -> dict[str, GradStats | None]:
        """Each gradient's norm, largest magnitude, mean, share of zeros and count of non-finite values, by name."""
        request = self._request("stats", lambda: self._select(select))
        rows, scale = self._measure(request, detailed=True), self._window.storage.loss_scale()
        known = {name: grad_stats(row, request.slots[name].numel, scale) for name, row in rows.items()}
        return {
            name: known.get(name, NO_ELEMENTS if self._has_gradient(param) else None)
            for name, param in request.params.items()
        }

    @contextlib.contextmanager
    def gathered(self, select: Select = None, writeback: bool = False) -> Iterator[None]:
        """Inside, the parameters are whole and `.grad` is the whole gradient. `writeback` keeps edits to `.grad`."""

        def choose() -> Named:
            self._window.check_not_lent(f"{self._label}.gathered()")
            return self._select(select)

        request = self._request("gathered", choose, f", writeback={bool(writeback)}")
        params = list(request.params.values())
        with self._window.lend():
            with self._window.storage.whole_params(params), _borrowed_grads(params):
                for name, grad in self._wholes(request):
                    request.params[name].grad = grad
                yield
                edited = {slot: slot.param.grad for slot in request.slots.values() if writeback}
            device = self._wiring.device
            self._window.replace(
                {slot: torch.zeros(slot.shape, device=device) if g is None else g for slot, g in edited.items()}
            )

    def save(self, folder: str | os.PathLike[str], select: Select = None) -> None:
        """Write the whole gradients to `folder` as safetensors files with an index."""

        def choose() -> Named:
            export.check_can_save(folder)
            return {name: param for name, param in self._select(select).items() if self._has_gradient(param)}

        request = self._request("save", choose, f", folder={str(folder)!r}")
        everyone = self._wiring.agreement.channel
        # The first rank of each group writes, so the parts of a model-parallel model go to folders of their own.
        own = {name for name in request.params if getattr(request.slots.get(name), "channel", everyone).rank == 0}
        grads = ((name, grad) for name, grad in self._wholes(request, lambda ranks: ranks[0]) if name in own)
        export.save(folder, grads, bool(own), self._wiring.agreement)

    def _check_readable(self, call: str) -> None:
        self._window.check_usable(call)
        self._window.take_back()
        if not self._window.is_open:
            raise self._no_window(call)

    def _no_window(self, call: str) -> Exception:
        return WindowError(
            f"{call} found no gradients: they exist from the first backward of a window until the update. Where the "
            "update follows at once, as inside accelerator.backward, read them in engine.register_step_hook(fn)."
        )

    def _has_gradient(self, param: torch.Tensor) -> bool:
        return param.requires_grad

    def _no_slot(self, name: str) -> Exception:
        return UnsupportedError(
            f"{name} requires a gradient, but the optimizer was not given it at initialize(), so the engine does not "
            "reduce it. Use engine.probe() for its gradient."
        )

    def _select(self, select: Select) -> Named:
        if select is not None:
            return self._catalog.many(select)
        known = self._window.slot_of
        return {
            name: param
            for name, param in self._catalog.params.items()
            if self._has_gradient(param) and (id(param) in known or not full_shape(param).numel())
        }

    def _slots_for(self, params: Named) -> dict[str, Slot]:
        slots = {}
        for name, param in params.items():
            if not self._has_gradient(param):
                continue
            if (slot := self._window.slot_of.get(id(param))) is not None:
                slots[name] = slot
            elif full_shape(param).numel():
                raise self._no_slot(name)
        return slots

    def _request(
        self, method: str, choose: Callable[[], Named], arguments: str = "", detail: Callable[[], Any] = lambda: None
    ) -> Request:
        call = f"{self._label}.{method}"
        if self._window.in_backward:
            self._window.check_usable(f"{call}()")  # the other ranks cannot be asked now

        def prepare() -> tuple[tuple[Named, dict[str, Slot]], str, Any]:
            params = choose()
            self._check_readable(f"{call}()")
            described = name_arguments(params) + arguments
            return (params, self._slots_for(params)), described, [self._window.unsynced, detail()]

        chosen, answers = agree_on_call(self._wiring.agreement.channel, self._wiring.call_timeout, call, prepare)
        return Request(*chosen, any(unsynced for unsynced, _ in answers), [detail for _, detail in answers])

    def _without_slot(self, param: torch.Tensor) -> torch.Tensor | None:
        if not self._has_gradient(param):
            return None
        return torch.zeros(full_shape(param), dtype=torch.float32, device=self._wiring.device)

    def _unscaled(self, tensor: torch.Tensor) -> torch.Tensor:
        copy = torch.empty(tensor.shape, dtype=torch.float32, device=self._wiring.device)
        scale = 1 / self._window.storage.loss_scale()
        self._window.reducer.kernels.transfer([tensor.to(copy.device)], [copy], scale, False, None)
        return copy

    @torch.no_grad()
    def _parts(self, bucket: Bucket, unsynced: bool) -> list[torch.Tensor]:
        """This rank's parts, still loss-scaled. Unreduced gradients are reduced into a copy, and stay as they are."""
        device = self._wiring.device
        if not unsynced:
            return [_stored_part(slot, device) for slot in bucket.slots]
        flat = torch.empty(bucket.numel, dtype=torch.float32, device=device)
        scale = 1 / bucket.slots[0].divisor
        self._window.reducer.kernels.flatten(local_gradients(bucket, device), flat, bucket.rows, scale, None)
        bucket.channel.reduce(flat, bucket.runs, flat.new_empty)()
        parts = bucket.own_parts(flat)
        for slot, part in zip(bucket.slots, parts, strict=True):
            if slot.filled:
                part.add_(slot.own_part().to(device))
        return parts

    def _measure(self, request: Request, detailed: bool) -> dict[str, list[float]]:
        slots = list(request.slots.values())
        if not slots:
            return {}
        if request.unsynced:
            buckets = fill_buckets(slots, self._batch_size)
            slots = [slot for bucket in buckets for slot in bucket.slots]
            table = torch.cat([measure(self._parts(bucket, True), self._wiring, detailed) for bucket in buckets])
        else:
            table = measure([_stored_part(slot, self._wiring.device) for slot in slots], self._wiring, detailed)
        rows = dict(zip(slots, combine(slots, table).tolist(), strict=True))
        return {name: rows[slot] for name, slot in request.slots.items()}

    def _wholes(
        self,
        request: Request,
        reader_among: Callable[[list[int]], int | None] = lambda ranks: None,
        resumable: str | None = None,
    ) -> Iterator[tuple[str, torch.Tensor | None]]:
        """`reader_among(ranks)` may name the one rank of a group that needs the result.

        `resumable` names the call if the user's code runs between batches, and may leave the loop on some ranks.
        """
        for number, batch in enumerate(self._batches(request)):
            unsynced = request.unsynced
            if resumable and number:
                unsynced = self._request(resumable, batch.copy, ", continued").unsynced
            slots = [request.slots[name] for name in batch if name in request.slots]
            wholes = self._gather(slots, unsynced, reader_among)
            for name, param in batch.items():
                yield (
                    name,
                    wholes.pop(request.slots[name], None) if name in request.slots else self._without_slot(param),
                )

    def _batches(self, request: Request) -> Iterator[Named]:
        batch: Named = {}
        numel = 0
        for name, param in request.params.items():
            size = request.slots[name].numel if name in request.slots else 0
            if numel and numel + size > self._batch_size:
                yield batch
                batch, numel = {}, 0
            batch[name] = param
            numel += size
        yield batch

    @torch.no_grad()
    def _gather(
        self, slots: list[Slot], unsynced: bool, reader_among: Callable[[list[int]], int | None]
    ) -> dict[Slot, torch.Tensor]:
        device, scale = self._wiring.device, 1 / self._window.storage.loss_scale()
        kernels = self._window.reducer.kernels
        if not unsynced and all(slot.replicated for slot in slots):
            copies = [torch.empty(slot.shape, dtype=torch.float32, device=device) for slot in slots]
            stores = [
                slot.store if slot.filled else copy.new_zeros(slot.shape)
                for slot, copy in zip(slots, copies, strict=True)
            ]
            kernels.transfer(stores, copies, scale, False, None)
            return dict(zip(slots, copies, strict=True))
        started = []
        for bucket in gather_buckets(slots, self._batch_size, device):
            ranks = bucket.channel.ranks
            if (reader := reader_among(ranks)) is None or reader in ranks:
                parts, flat = (
                    self._parts(bucket, unsynced),
                    torch.empty(bucket.numel, dtype=torch.float32, device=device),
                )
                only_to = None if reader is None else ranks.index(reader)
                started.append((bucket, start_gather(bucket, parts, flat, kernels, scale, only_to)))
        return {slot: whole for bucket, finish in started for slot, whole in zip(bucket.slots, finish(), strict=True)}


def _stored_part(slot: Slot, device: torch.device) -> torch.Tensor:
    return slot.own_part() if slot.filled else torch.zeros(slot.stop - slot.start, dtype=torch.float32, device=device)


@contextlib.contextmanager
def _borrowed_grads(params: list[torch.Tensor]) -> Iterator[None]:
    """Lets `.grad` be fp32 whatever the parameter's dtype, and puts back what was there."""
    before = [(param, param.grad, param.grad_dtype) for param in params]
    for param in params:
        param.grad = None
        if param.is_floating_point() and param.dtype != torch.float32:
            param.grad_dtype = None
    try:
        yield
    finally:
        for param, grad, dtype in before:
            param.grad = None
            if param.grad_dtype != dtype:
                param.grad_dtype = dtype
            if grad is not None and grad.shape == param.shape:
                param.grad = grad
