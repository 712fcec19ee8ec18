"""Which sample each element belongs to, where that is no longer told by one dimension: the slow, exact way.

A tensor's *owners* broadcast to its shape. Each is a sample's number, `SHARED` or `MIXED`. An operation that only moves
or adds elements is run on the owners themselves. Any other must have a rule for each dimension in which they vary.
"""

from typing import Any

import torch

from . import axes
from .calls import Call, tensors_in
from .rows import MIXED, SHARED, Batch, Layout, Mixed, Rows, join, owners_of

# The arguments that hold the data. The result is linear in them.
_MOVERS = {
    **dict.fromkeys("index unsafe_index index_select gather take masked_select embedding flip roll".split(), (0,)),
    **dict.fromkeys("cat stack repeat reshape reshape_as flatten unsafe_view split_with_sizes_copy".split(), (0,)),
    **dict.fromkeys([f"{kind}_pad{n}d" for kind in ("reflection", "replication") for n in (1, 2, 3)], (0,)),
    **dict.fromkeys("copy slice_scatter select_scatter".split(), (0, 1)),
    **dict.fromkeys("index_put masked_scatter constant_pad_nd put".split(), (0, 2)),
    **dict.fromkeys("scatter scatter_add scatter_reduce index_add index_copy index_fill index_reduce".split(), (0, 3)),
}
_AS_SUMS: dict[str, Any] = {"scatter_reduce": torch.scatter_add, "index_reduce": torch.index_add}

Marked = list[tuple[torch.Tensor, Layout]]


def moves_elements(call: Call) -> bool:
    return call.name in _MOVERS


def data_among(call: Call, marked: Marked) -> Marked:
    """Leaves out the indices of an operation that moves marked elements."""
    data = set(map(id, tensors_in(call.args[at] for at in _MOVERS.get(call.name, ()) if at < len(call.args))))
    return [item for item in marked if id(item[0]) in data] or marked


def follow(rule: axes.Rule, call: Call, marked: Marked, output: torch.Tensor, batch: Batch) -> torch.Tensor:
    """The owners of `output`."""
    owners = {id(tensor): owners_of(tensor, layout) for tensor, layout in marked}
    data = tensors_in(call.args[at] for at in _MOVERS.get(call.name, ()) if at < len(call.args))
    if any(id(tensor) in owners for tensor in data):
        try:
            return _moved(call, owners, data)
        except (RuntimeError, IndexError, TypeError):  # a form of the call that does not take other data
            return output.new_full([1] * output.ndim, MIXED, dtype=torch.int64)
    result = output.new_full([1] * output.ndim, SHARED, dtype=torch.int64)
    for tensor, _ in marked:
        result = join(result, _by_rule(rule, call, tensor, owners[id(tensor)], output, batch))
    return result


def as_rows(owners: torch.Tensor, shape: torch.Size, batch: Batch) -> Rows | type[Mixed] | None:
    """Says whether they are rows again, or mixed. Waits for the device."""
    if bool((owners == MIXED).any()):
        return Mixed
    for dim, length in enumerate(shape):
        if length and length % batch.size == 0 and owners.shape[dim] == length:
            for run in dict.fromkeys([length // batch.size, 1]):
                rows = Rows(batch, dim, run)
                if bool(((owners == rows.owners(shape, owners.device)) | (owners == SHARED)).all()):
                    return rows
    return None


def _by_rule(
    rule: axes.Rule, call: Call, operand: torch.Tensor, owners: torch.Tensor, output: torch.Tensor, batch: Batch
) -> torch.Tensor:
    for dim in range(owners.ndim):
        if owners.shape[dim] > 1 and bool((owners == owners.narrow(dim, 0, 1)).all()):
            owners = owners.narrow(dim, 0, 1)
    shape, places = [1] * output.ndim, []
    for dim in (dim for dim, length in enumerate(owners.shape) if length != 1):
        place = rule(call, operand, Rows(batch, dim, 1), output)
        if not isinstance(place, int) or not 0 <= place < output.ndim or output.shape[place] != owners.shape[dim]:
            return owners.new_full([1] * output.ndim, MIXED)
        shape[place] = owners.shape[dim]
        places.append(place)
    return owners.reshape(shape) if places == sorted(set(places)) else owners.new_full([1] * output.ndim, MIXED)


def _moved(call: Call, owners: dict[int, torch.Tensor], data: list[torch.Tensor]) -> torch.Tensor:
    """Moves each element's count, owner and squared owner. A sum has one owner if those show no variance."""
    spares_width = _spares_last_dimension(call) and all(owners[id(t)].shape[-1] == 1 for t in data if id(t) in owners)

    def moment(power: int) -> torch.Tensor:
        def shadow(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return list(map(shadow, value))
            if not isinstance(value, torch.Tensor):
                return 0
            own = owners.get(id(value), value.new_full((), SHARED, dtype=torch.int64))
            values = (own.double() ** power * (own != SHARED)).masked_fill(own == MIXED, torch.nan)
            shape = (*value.shape[:-1], 1) if spares_width and value.ndim else value.shape
            return values.expand(shape).clone() if call.in_place and value is call.args[0] else values.expand(shape)

        args = [shadow(arg) if at in _MOVERS[call.name] else arg for at, arg in enumerate(call.args)]
        if call.name in _AS_SUMS:
            return _AS_SUMS[call.name](*args[:4])
        return call.func(*args, **{key: value for key, value in call.kwargs.items() if key not in ("alpha", "out")})

    count, total, squares = map(moment, range(3))
    result = (total / count).nan_to_num(SHARED).long()
    return result.masked_fill_(count * squares != total * total, MIXED)


def _spares_last_dimension(call: Call) -> bool:
    """Whether it picks whole vectors, as routing does. Their owners then need no width."""
    if call.name in ("index", "index_put"):
        return len(axes.by_dimension(call.args[1])) < call.args[0].ndim
    is_by_index = call.name in ("index_select", "index_add", "index_copy")
    return is_by_index and call.args[1] % call.args[0].ndim != call.args[0].ndim - 1
