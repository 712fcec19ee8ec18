"""The reading half of `engine.grads`, which probes offer too. Reading never changes the window."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch

from ..comm.agreement import agree_on_call, name_arguments
from ..comm.ops import Kind, Op, Vote
from ..errors import ArgumentError, RankMismatchError, UnsupportedError, WindowError
from ..reduction.bucket import Bucket
from ..reduction.layout import ShardLayout
from ..reduction.reshard import reshard
from . import export, phase
from .param_index import Named, Param, ParamIndex, Select
from .statistics import NO_ELEMENTS, GradStats, combine, grad_stats
from .values import Request, WindowValues
from .window import Contents, Window

T = TypeVar("T")


class Shard(NamedTuple):
    """`values` are the elements of the flattened gradient from `offset` on."""

    values: torch.Tensor
    offset: int


class GradientReader:
    """Gradients in fp32 and the parameter's true shape, with no loss scale, and before the config's clipping.

    Any rank may read reduced gradients alone. For unreduced ones, every rank must make the same call.
    """

    def __init__(self, window: Window, param_index: ParamIndex, label: str) -> None:
        self._window, self._param_index, self._label = window, param_index, label
        self._comm, self._reducer = window.comm, window.reducer
        self._grad_values = WindowValues(window)

    def full(self, param: Param, dst: int | None = None) -> torch.Tensor | None:
        """The whole gradient, on every rank or on global rank `dst` alone. None for a frozen parameter."""

        def choose() -> Named:
            if dst is not None and not (isinstance(dst, int) and 0 <= dst < torch.distributed.get_world_size()):
                raise ArgumentError(f"dst must be a rank below {torch.distributed.get_world_size()}, not {dst!r}.")
            return dict([self._param_index.one(param)])

        request = self._request("full", choose, "" if dst is None else f", dst={dst}")
        ((_, grad),) = self._wholes(request, lambda ranks: dst)
        return grad if dst in (None, torch.distributed.get_rank()) else None

    def items(self, select: Select = None) -> Iterator[tuple[str, torch.Tensor | None]]:
        """Yield `(name, whole gradient)`, gathering one batch at a time."""
        return self._wholes(self._request("items", lambda: self._select(select)), resumable="items")

    def shard(self, param: Param) -> Shard | None:
        """This rank's part. The ranks' parts tile the gradient. Once that is reduced, any rank may ask alone."""
        self._check_readable(f"{self._label}.shard()")
        if self._holds_unreduced():
            request = self._request("shard", lambda: dict([self._param_index.one(param)]))
        else:
            params = dict([self._param_index.one(param)])
            request = Request(params, self._layouts_for(params), False, [])
        for layout in request.layouts.values():
            (part,) = self._reducer.own_parts(Bucket([layout]), request.unsynced)
            return Shard(self._grad_values.unscaled(part), layout.start)
        grad = self._without_layout(*request.params.values())
        return None if grad is None else Shard(grad.flatten(), 0)

    def norms(self, select: Select = None) -> dict[str, float | None]:
        """Each gradient's L2 norm, by name."""
        request = self._request("norms", lambda: self._select(select))
        rows, scale = self._grad_values.measure(request, detailed=False), self._window.scale()
        return {
            name: math.sqrt(rows[name][0]) / scale if name in rows else 0.0 if self._has_gradient(param) else None
            for name, param in request.params.items()
        }

    def global_norm(self, select: Select = None) -> float:
        """The L2 norm of all the selected gradients together."""
        rows = self._grad_values.measure(self._request("global_norm", lambda: self._select(select)), detailed=False)
        return math.sqrt(sum(row[0] for row in rows.values())) / self._window.scale()

    @torch.no_grad()
    def dot(self, other: "GradientReader", select: Select = None) -> float:
        """The dot product with another `grads` of the same engine, over the selected parameters that both have."""
        own, others = self._request_with(other, "dot", select)
        if not own.layouts:
            return 0.0
        if own.is_alone:
            pairs = zip(self._wholes(own), other._wholes(others), strict=True)
            return sum(
                float(torch.sum(a * b, dtype=torch.float64))
                for (_, a), (_, b) in pairs
                if a is not None and b is not None
            )
        (first, ours), (second, theirs) = (self, own), (other, others)
        if _is_sharded(ours) and not _is_sharded(theirs):
            (first, ours), (second, theirs) = (second, theirs), (first, ours)
        layouts: list[ShardLayout] = []
        products: list[torch.Tensor] = []
        for bucket, names in first._grad_values.buckets(ours):
            sources = [theirs.layouts[name] for name in names]
            if sources[0].group.size == bucket.group.size:
                parts = reshard(second._grad_values.parts(sources, theirs.unsynced), sources, bucket)
            else:  # each rank has a whole gradient of its own, and so a result of its own
                wholes = second._grad_values.gather(sources, theirs.unsynced, lambda ranks: None)
                parts = [wholes[source].view(-1) * second._window.scale() for source in sources]
            products += map(torch.dot, first._grad_values.parts(bucket.layouts, ours.unsynced), parts)
            layouts += bucket.layouts
        total = combine(layouts, torch.stack(products).double()[:, None]).sum().item()
        return total / self._window.scale() / other._window.scale()

    def stats(self, select: Select = None) -> dict[str, GradStats | None]:
        """Each gradient's norm, largest magnitude, mean, share of zeros and count of non-finite values, by name."""
        request = self._request("stats", lambda: self._select(select))
        rows, scale = self._grad_values.measure(request, detailed=True), self._window.scale()
        known = {name: grad_stats(row, request.layouts[name].numel, scale) for name, row in rows.items()}
        return {
            name: known.get(name, NO_ELEMENTS if self._has_gradient(param) else None)
            for name, param in request.params.items()
        }

    @contextlib.contextmanager
    def gathered(self, select: Select = None, writeback: bool = False) -> Iterator[None]:
        """Inside, the parameters are whole and `.grad` is the whole gradient. `writeback` keeps edits to `.grad`."""

        def choose() -> Named:
            self._window.phases.require(f"{self._label}.gathered()", phase.BORROW)
            return self._select(select)

        request = self._request("gathered", choose, f", writeback={bool(writeback)}", needs_all=bool(writeback))
        params = list(request.params.values())
        with self._window.borrow_grads():
            with self._window.storage.gathered_params(params), _fp32_grads(params):
                for name, grad in self._wholes(request):
                    request.params[name].grad = grad
                yield
                edited = {layout: layout.param.grad for layout in request.layouts.values() if writeback}
            device = self._comm.device
            if writeback:
                reduced, local = self._reducer.reduced, self._reducer.local
                op, count = Op(Kind.READ, f"{self._label}.gathered()"), len(self._window.layouts)
                held = self._comm.rank_sync.check(op, members=reduced.used | local.held, most_members=count).members
                unused = [each for each, g in edited.items() if g is None or not (held >> each.index & 1 or g.any())]
                self._window.replace(
                    {each: torch.zeros(each.shape, device=device) if g is None else g for each, g in edited.items()}
                )
                with self._window.borrow_grads():
                    reduced.set_used(unused, False)

    def save(self, folder: str | os.PathLike[str], select: Select = None) -> None:
        """Write the whole gradients to `folder` as safetensors files with an index."""

        def choose() -> Named:
            export.check_can_save(folder)
            return {name: param for name, param in self._select(select).items() if self._has_gradient(param)}

        request = self._request("save", choose, f", folder={str(folder)!r}")
        everyone = self._comm.group
        # The first rank of each group writes, so the parts of a model-parallel model go to folders of their own.
        firsts = (name for name in request.params if getattr(request.layouts.get(name), "group", everyone).rank == 0)
        own = set(request.params if request.is_alone else firsts)
        grads = ((name, grad) for name, grad in self._wholes(request, lambda ranks: ranks[0]) if name in own)
        if request.is_alone:
            return export.save(folder, grads, everyone.ranks[0], lambda problem: [problem])
        export.save(folder, grads, torch.distributed.get_rank() if own else None, self._comm.rank_sync.collect)

    def _check_readable(self, call: str, params: Named | None = None) -> None:
        """With `params`, it looks at the `.grad` of those alone, so that a loop over all is not quadratic."""
        window = self._window
        window.phases.require(call, phase.READ)
        known = (window.layout_of.get(id(param)) for param in (params or {}).values())
        window.take_back(list(filter(None, known)) if params and window.is_open else None)
        if not window.is_open:
            raise self._no_window(call)

    def _no_window(self, call: str) -> Exception:
        return WindowError(
            f"{call} found no gradients: they exist from the first backward of a window until the update. Where a "
            "framework or a pipeline runs both, read them in engine.register_step_hook(fn)."
        )

    def _has_gradient(self, param: torch.Tensor) -> bool:
        return param.requires_grad

    def _no_layout(self, name: str) -> Exception:
        return UnsupportedError(
            f"{name} requires a gradient, but the optimizer was not given it at initialize(), so the engine does not "
            "reduce it. Use engine.probe() for its gradient."
        )

    def _select(self, select: Select) -> Named:
        if select is not None:
            return self._param_index.many(select)
        known = self._window.layout_of
        return {
            name: param
            for name, param in self._param_index.params.items()
            if self._has_gradient(param) and (id(param) in known or not self._param_index.full_shape(param).numel())
        }

    def _layouts_for(self, params: Named) -> dict[str, ShardLayout]:
        layouts = {}
        for name, param in params.items():
            if not self._has_gradient(param):
                continue
            if (layout := self._window.layout_of.get(id(param))) is not None:
                layouts[name] = layout
            elif self._param_index.full_shape(param).numel():
                raise self._no_layout(name)
        return layouts

    def _request(
        self,
        method: str,
        choose: Callable[[], Named],
        arguments: str = "",
        detail: Callable[[], Any] = lambda: None,
        call: str | None = None,
        needs_all: bool = False,
    ) -> Request:
        call = call or f"{self._label}.{method}"
        self._window.phases.require(f"{call}()", phase.REDUCE)  # the other ranks cannot be asked now

        def prepare() -> tuple[tuple[Named, dict[str, ShardLayout]], str, Any]:
            params = choose()
            self._check_readable(f"{call}()", params)
            described = name_arguments(params) + arguments
            return (params, self._layouts_for(params)), described, [self._holds_unreduced(), detail()]

        chosen, answers, is_alone = self._agree(call, prepare, [self], needs_all)
        return Request(*chosen, any(unsynced for unsynced, _ in answers), [detail for _, detail in answers], is_alone)

    def _agree(
        self, call: str, prepare: Callable[[], tuple[T, str, Any]], readers: list["GradientReader"], needs_all: bool
    ) -> tuple[T, list[Any], bool]:
        """As `agree_on_call`, and says whether this rank goes on alone instead."""
        rank_sync = self._comm.rank_sync
        if not needs_all and not any(each._holds_unreduced() for each in readers):
            result, described, detail = prepare()
            if not any(each._holds_unreduced() for each in readers):  # the program may have added to `.grad`
                states = ((each._reducer.served.number, each._reducer.reduced.clippings) for each in readers)
                op = Op(Kind.READ, f"{call}({described})", *states)
                votes = rank_sync.check(op, Vote.OPTIONAL | Vote.READS).votes
                if Vote.READS_UNREDUCED not in votes or rank_sync.presence.is_behind_the_callers():
                    return result, [detail], Vote.ALONE in votes
        votes = Vote.NONE if needs_all else Vote.READS_UNREDUCED
        result, details = agree_on_call(rank_sync, self._comm.call_timeout, call, prepare, votes)
        if needs_all:
            self._reducer.apply_factor()
        return result, details, False

    def _request_with(
        self, other: Any, method: str, select: Select, arguments: Callable[[], str] = str, is_write: bool = False
    ) -> tuple[Request, Request]:
        """Ours and `other`'s, for the selected parameters that both have. `arguments` checks and describes the rest."""
        call = f"{self._label}.{method}"
        self._window.phases.require(f"{call}()", phase.REDUCE)

        def prepare() -> tuple[tuple[Named, list[dict[str, ShardLayout]]], str, Any]:
            if not isinstance(other, GradientReader):
                raise ArgumentError(f"{call}() takes the `grads` of a probe or engine, not a {type(other).__name__}.")
            if other._param_index is not self._param_index:
                raise ArgumentError(f"{call}() takes gradients of the same engine, and these are another's.")
            chosen = self._select(select)
            params = {name: p for name, p in chosen.items() if self._has_gradient(p) and other._has_gradient(p)}
            if not params:
                raise ArgumentError(f"{call}() found no selected parameter for which both have a gradient.")
            for reader in (other,) if is_write else (self, other):
                reader._check_readable(f"{call}()")
            layouts = [reader._layouts_for(params) for reader in (self, other)]
            averaged = any(layout.group.size > 1 for layout in layouts[1].values())
            described = f"{other._label}{' with average=False' * (not averaged)}{arguments()}, {name_arguments(params)}"
            return (params, layouts), described, [self._holds_unreduced(), other._holds_unreduced()]

        readers = [each for each in (self, other) if isinstance(each, GradientReader)]
        (params, layouts), answers, is_alone = self._agree(call, prepare, readers, needs_all=is_write)
        own, others = (Request(params, layouts[i], any(answer[i] for answer in answers), [], is_alone) for i in (0, 1))
        return own, others

    def _without_layout(self, param: torch.Tensor) -> torch.Tensor | None:
        if not self._has_gradient(param):
            return None
        return torch.zeros(self._param_index.full_shape(param), dtype=torch.float32, device=self._comm.device)

    def _holds_unreduced(self) -> bool:
        return self._window.contents is Contents.UNREDUCED

    def _wholes(
        self,
        request: Request,
        reader_among: Callable[[list[int]], int | None] = lambda ranks: None,
        resumable: str | None = None,
    ) -> Iterator[tuple[str, torch.Tensor | None]]:
        """`reader_among(ranks)` may name the one rank of a group that needs the result.

        `resumable` names the call if the user's code runs between batches, and may leave the loop on some ranks.
        """
        for number, batch in enumerate(self._grad_values.batches(request)):
            if resumable and number:
                request = self._resume(f"{self._label}.{resumable}()", request, batch)
            layouts = [request.layouts[name] for name in batch if name in request.layouts]
            values = self._grad_values
            wholes = (
                values.gather_alone(layouts)
                if request.is_alone
                else values.gather(layouts, request.unsynced, reader_among)
            )
            for name, param in batch.items():
                yield (
                    name,
                    wholes.pop(request.layouts[name], None) if name in request.layouts else self._without_layout(param),
                )

    def _resume(self, call: str, request: Request, batch: Named) -> Request:
        """The loop's body may have run a backward pass, and other ranks may have left the loop."""
        self._check_readable(call)
        votes = Vote.HOLDS_UNREDUCED if self._holds_unreduced() else Vote.NONE
        if request.is_alone:
            votes |= Vote.ALONE
        else:
            op = Op(Kind.READ, call, name_arguments(batch), self._reducer.reduced.clippings)
            votes |= Vote.PATIENT if votes or request.unsynced else Vote.NONE
            votes = self._comm.rank_sync.check(op, votes | Vote.OPTIONAL | Vote.READS).votes
        if Vote.ALONE | Vote.HOLDS_UNREDUCED in votes:
            raise RankMismatchError(
                f"Some rank left the loop over {call} and went on with training. Unreduced gradients need every rank."
            )
        return request._replace(unsynced=Vote.HOLDS_UNREDUCED in votes, is_alone=Vote.ALONE in votes)


def _is_sharded(request: Request) -> bool:
    return any(layout.group.size > 1 for layout in request.layouts.values())


@contextlib.contextmanager
def _fp32_grads(params: list[torch.Tensor]) -> Iterator[None]:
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
