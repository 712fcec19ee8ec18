"""`optimizer.state`, as the program sees it: whole tensors by parameter, of which each rank keeps a shard.

Its tensors are lazy; see Note [Lazy tensors]. Any rank can read alone. A change needs all ranks, so none is ever ahead
of a reader. One may be behind, so the changes are counted, and a question says how many it expects.
"""

import collections
import contextlib
import io
import itertools
import threading
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple, Protocol

import torch

from ..comm.context import CommContext
from ..comm.ops import Kind, Op, Vote
from ..comm.shard_server import ServedShards
from ..errors import UnsupportedError
from ..lazy import Call, LazyTensor, Placeholder, Source
from ..reduction.gather import gather_one, read_alone
from ..reduction.layout import ShardLayout
from .masters import Masters, Part

_FIELD = 32  # bits for a layout's index, and for the hash of a key, in the number that a reader asks for
_LONGEST_WAIT = 1800.0


class Shard(NamedTuple):
    """Stands for a tensor of the state in its description."""

    shape: torch.Size
    dtype: torch.dtype
    is_readable: bool = True


class States(Protocol):
    """Keeps the state. `path` names the optimizer inside the program's that it belongs to."""

    def holder(self, part: Part) -> int | None:
        """The one rank, in the part's group, that can describe it. None if all can."""

    def describe(self, part: Part, path: str) -> dict[str, Any]: ...
    def layout_of(self, part: Part, shape: torch.Size) -> ShardLayout: ...
    def shard(
        self, part: Part, path: str, key: str, write: bool, dtype: torch.dtype
    ) -> contextlib.AbstractContextManager[torch.Tensor]:
        """Yields this rank's elements."""

    def check(self, part: Part, key: str, value: Any) -> None:
        """Raises unless `put` can take the value."""

    def put(self, part: Part, path: str, key: str, value: Any, group: dict[str, Any]) -> None: ...
    def remove(self, part: Part, path: str, keys: Iterable[str]) -> None: ...
    def tensors(self) -> Iterator[Any]: ...


class StateAccess:
    """Owns the count of changes, and knows which lazy tensors and which parameters' states the program holds."""

    states: States

    def __init__(
        self, masters: Masters, comm: CommContext, paths: list[str], group_of: Callable[[Part], dict[str, Any]]
    ) -> None:
        self.masters, self.comm, self._paths, self._group_of = masters, comm, paths, group_of
        self._sources: weakref.WeakValueDictionary[tuple[Part, str, str], _Tensor] = weakref.WeakValueDictionary()
        self._held: weakref.WeakValueDictionary[tuple[Part, str], ParamState] = weakref.WeakValueDictionary()
        self._changes, self._changed, self._is_changing = 0, threading.Condition(), False
        self._told: dict[Part, dict[str, dict[str, Any]]] = {}  # by other ranks, since the last change
        this = weakref.ref(self)
        self.served = ServedShards("the optimizer's state", comm.streams, lambda n: this()._look_up(n), None)  # type: ignore[union-attr]
        comm.rank_sync.presence.shard_server.add(self.served, comm.device)
        self.served.publish()

    def state_of(self, part: Part, path: str) -> "ParamState":
        if (held := self._held.get((part, path))) is None:
            held = self._held[part, path] = ParamState(self, part, path)
        return held

    def describe(self, part: Part, path: str) -> dict[str, Any]:
        holder, group = self.states.holder(part), part.layout.group
        if holder is None or holder == group.rank:
            return self.states.describe(part, path)
        if part not in self._told:
            server, asked = self.comm.rank_sync.presence.shard_server, {group.ranks[holder]: [self._number(part, 0)]}
            *_, (_, _, told) = server.read(self.served, asked)
            self._told[part] = torch.load(io.BytesIO(told.numpy().tobytes()), "cpu", weights_only=False)
        return self._told[part][path]

    def entries(self, part: Part, path: str) -> dict[str, Any]:
        described = self.describe(part, path).items()
        return {key: self._lazy(part, path, key, v) if isinstance(v, Shard) else v for key, v in described}

    @contextlib.contextmanager
    def changing(self, what: str | None = None) -> Iterator[None]:
        """On all ranks. Without `what`, they have just agreed on something else."""
        if self._is_changing:
            yield
            return
        if what is not None:
            self.comm.rank_sync.require_all(Op(Kind.CHANGE_STATE, what))
        self._is_changing = True
        try:
            yield
        finally:
            self.served.publish()
            self._told.clear()
            with self._changed:
                self._is_changing, self._changes = False, self._changes + 1
                self._changed.notify_all()

    def replace(self, changes: Mapping[tuple[Part, str], Mapping[str, Any]], what: str | None, merge: bool) -> None:
        """Gives parameters new entries. Unless they `merge`, the old ones go, and whoever holds those keeps them."""
        changes = {place: dict(changes[place]) for place in sorted(changes, key=lambda place: place[0].flat)}
        for (part, _), entries in changes.items():
            for key, value in entries.items():
                self.states.check(part, key, value)
        before = {place: self.describe(*place) for place in changes}  # while their holders still have them
        with self.changing(what):
            for (part, path), entries in changes.items():
                if not merge and (held := self._held.pop((part, path), None)) is not None:
                    held.detach(before[part, path], self._lazy)
                for key, value in list(entries.items()):
                    if self._is_current(value, (part, path, key)):
                        del entries[key]
                        before[part, path] = {k: v for k, v in before[part, path].items() if k != key}
                self._let_go(part, path, entries if merge else before[part, path])
            for flat, places in itertools.groupby(changes, lambda place: place[0].flat):
                with self.masters.in_memory(flat):
                    for part, path in places:
                        entries, old = changes[part, path], before[part, path]
                        self.states.remove(part, path, [key for key in old if not merge or key in entries])
                        for key, value in entries.items():
                            self.states.put(part, path, key, plain(value), self._group_of(part))

    def remove(self, part: Part, path: str, key: str) -> None:
        with self.changing(f"{key!r} of {part.layout.name}"):
            self._let_go(part, path, [key])
            self.states.remove(part, path, [key])

    def let_go_of_all(self) -> None:
        """A checkpoint is about to replace the state."""
        for source in list(self._sources.values()):
            source.outlive()
        self._sources.clear()

    def read(self, source: "_Tensor", own: torch.Tensor, is_served: bool) -> torch.Tensor:
        comm, layout, op = self.comm, source.layout, Op(Kind.READ, f"an operator on {source.name}")
        if not is_served and not self._is_changing:
            comm.rank_sync.require_all(op)
        elif not self._is_changing and Vote.ALONE in comm.rank_sync.check(op, Vote.OPTIONAL | Vote.READS).votes:
            number = self._number(source.part, _hash(source.path, source.key))
            return read_alone({number: layout}, [own], self.served, comm.rank_sync, comm.device, own.dtype)[0]
        return gather_one(layout, own, comm.device)

    def _lazy(self, part: Part, path: str, key: str, shard: Shard) -> LazyTensor:
        source = self._sources.get((part, path, key))
        if source is None or source.shard != shard:
            source = self._sources[part, path, key] = _Tensor(self, part, path, key, shard)
        return LazyTensor.of(source, Placeholder.of(shard.shape, shard.dtype, self.comm.device))

    def _is_current(self, value: Any, place: tuple[Part, str, str]) -> bool:
        is_whole = isinstance(value, LazyTensor) and value.is_all and value.shape == value.source.shape
        return is_whole and value.source is self._sources.get(place)

    def _let_go(self, part: Part, path: str, keys: Iterable[str]) -> None:
        for source in filter(None, [self._sources.pop((part, path, key), None) for key in keys]):
            source.outlive()

    def _number(self, part: Part, code: int) -> int:
        return (self._changes << _FIELD | part.layout.index) << _FIELD | code

    def _look_up(self, number: int) -> torch.Tensor | None:
        """In a thread of the server. A code of 0 asks for the description."""
        changes, index, code = number >> 2 * _FIELD, number >> _FIELD & (1 << _FIELD) - 1, number & (1 << _FIELD) - 1
        with self._changed:
            if not self._changed.wait_for(lambda: self._changes >= changes, self.comm.call_timeout or _LONGEST_WAIT):
                return None
        part = next(part for part in self.masters.parts.values() if part.layout.index == index)
        described = {path: self.states.describe(part, path) for path in self._paths}
        if not code:
            # Not on the stream that computes, which may be stuck behind a collective that awaits the reader.
            with torch.Stream(self.comm.device) if self.comm.streams.exist else contextlib.nullcontext():
                torch.save(described, told := io.BytesIO())
            return torch.frombuffer(bytearray(told.getbuffer()), dtype=torch.uint8)
        for path, key in ((path, key) for path, entries in described.items() for key in entries):
            if _hash(path, key) == code and part.flat not in self.masters.on_disk:
                with self.states.shard(part, path, key, False, described[path][key].dtype) as own:
                    return own
        return None


class _Tensor(Source):
    """One tensor of one parameter's state. Once it is no longer that, it owns a copy of this rank's shard."""

    def __init__(self, access: StateAccess, part: Part, path: str, key: str, shard: Shard) -> None:
        self._access, self.part, self.path, self.key, self.shard = access, part, path, key, shard
        self.name, self.shape = f"the optimizer's {key!r} of {part.layout.name}", shard.shape
        self.layout = access.states.layout_of(part, shard.shape)
        self._kept: torch.Tensor | None = None

    def outlive(self) -> None:
        if self.shard.is_readable:
            with self.own(write=False) as own:
                self._kept = own.clone()

    def own(self, write: bool) -> contextlib.AbstractContextManager[torch.Tensor]:
        if not self.shard.is_readable:
            raise UnsupportedError(
                f"Each rank has {self.name} in a form of its own, so there is no whole tensor. Use save_checkpoint(), "
                'or "optimizer_layout": "whole".'
            )
        if self._kept is not None:
            return contextlib.nullcontext(self._kept)
        return self._access.states.shard(self.part, self.path, self.key, write, self.shard.dtype)

    def read(self) -> torch.Tensor:
        with self.own(write=False) as own:
            return self._access.read(self, own, is_served=self._kept is None)

    @contextlib.contextmanager
    def editing(self, call: Call, needs_values: bool) -> Iterator[torch.Tensor]:
        access = self._access
        with access.changing(f"{self.key!r} of {self.part.layout.name} with {call}"):
            whole = (
                self.read()
                if needs_values
                else torch.empty(self.shape, dtype=self.shard.dtype, device=access.comm.device)
            )
            yield whole
            with self.own(write=True) as own:
                own.copy_(whole.view(-1)[self.layout.start : self.layout.stop])

    def rebind(self, lazy: LazyTensor, value: torch.Tensor) -> None:
        if not lazy.is_all or value.shape != lazy.shape:
            return super().rebind(lazy, value)
        lazy.copy_(value.detach())


class ParamState(MutableMapping[str, Any]):
    """`optimizer.state[param]`. Once it has been deleted or replaced there, it is a table of its own."""

    def __init__(self, access: StateAccess, part: Part, path: str) -> None:
        self._access, self._part, self._path = access, part, path
        self._own: dict[str, Any] | None = None

    def detach(self, described: dict[str, Any], lazy: Callable[[Part, str, str, Shard], LazyTensor]) -> None:
        place = self._part, self._path
        self._own = {key: lazy(*place, key, v) if isinstance(v, Shard) else v for key, v in described.items()}

    def copy(self) -> dict[str, Any]:
        return self._access.entries(self._part, self._path) if self._own is None else dict(self._own)

    def __getitem__(self, key: str) -> Any:
        return self.copy()[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys())

    def __len__(self) -> int:
        return len(self._keys())

    def __contains__(self, key: object) -> bool:
        return key in self._keys()

    def __setitem__(self, key: str, value: Any) -> None:
        if self._own is not None:
            self._own[key] = value
        else:
            changes = {(self._part, self._path): {key: value}}
            self._access.replace(changes, f"{key!r} of {self._part.layout.name}", merge=True)

    def __delitem__(self, key: str) -> None:
        if self._own is not None:
            del self._own[key]
        elif key not in self:
            raise KeyError(key)
        else:
            self._access.remove(self._part, self._path, key)

    def clear(self) -> None:
        for key in list(self):
            del self[key]

    def __repr__(self) -> str:
        return repr(self.copy())

    def __reduce__(self) -> Any:
        return collections.OrderedDict, (), None, None, iter(self.copy().items())

    def _keys(self) -> list[str]:
        return list(self._access.describe(self._part, self._path) if self._own is None else self._own)


class StateView(MutableMapping[Any, Any]):
    """`optimizer.state`. Keys that have no master weights, such as frozen parameters, are in `others`."""

    def __init__(self, access: StateAccess, path: str, others: Callable[[], dict[Any, Any]], is_ours: Any) -> None:
        """`is_ours(key)` says whether a key of `others` is a substitute, which the program must not see."""
        self.access, self._path, self._others, self._is_ours = access, path, others, is_ours

    def assign(self, states: Mapping[Any, Any], what: str | None) -> None:
        """Replaces all."""
        states, others = dict(states.items()), self._others()
        parts = self.access.masters.parts
        self.access.replace({(part, self._path): states.pop(p, {}) for p, part in parts.items()}, what, merge=False)
        for key in [key for key in others if not self._is_ours(key)]:
            del others[key]
        others.update(states)

    def __getitem__(self, key: Any) -> Any:
        part = self._part_of(key)
        return self._others()[key] if part is None else self.access.state_of(part, self._path)

    def __setitem__(self, key: Any, value: Any) -> None:
        if (part := self._part_of(key)) is None:
            self._others()[key] = value
        elif value is not self[key]:
            self.access.replace({(part, self._path): value}, part.layout.name, merge=False)

    def __delitem__(self, key: Any) -> None:
        if (part := self._part_of(key)) is None:
            del self._others()[key]
        elif key not in self:
            raise KeyError(f"{part.layout.name} has no state in the optimizer")
        else:
            self[key] = {}

    def __contains__(self, key: object) -> bool:
        part = self._part_of(key)
        return key in self._others() if part is None else bool(self.access.describe(part, self._path))

    def __iter__(self) -> Iterator[Any]:
        others = [key for key in self._others() if not self._is_ours(key)]
        return iter([*filter(self.__contains__, self.access.masters.parts), *others])

    def __len__(self) -> int:
        return len(list(iter(self)))

    def get(self, key: Any, default: Any = None) -> Any:
        return default if key not in self else self[key]  # noqa: SIM401

    def pop(self, key: Any, *default: Any) -> Any:
        if key not in self and default:
            return default[0]
        value = self[key]
        del self[key]
        return value

    def setdefault(self, key: Any, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def clear(self) -> None:
        self.assign({}, "all parameters")

    def copy(self) -> dict[Any, Any]:
        return collections.defaultdict(dict, self.items())

    def __repr__(self) -> str:
        return f"<the optimizer's state of {len(self)} parameters>"

    def __reduce__(self) -> Any:
        return collections.defaultdict, (dict,), None, None, iter(self.items())

    def _part_of(self, key: Any) -> Part | None:
        return self.access.masters.parts.get(key) if isinstance(key, torch.Tensor) else None


def plain(value: Any) -> Any:
    """A tensor with its values at hand. For a lazy one, all ranks must come."""
    if not isinstance(value, torch.Tensor):
        return value
    value = value.detach()
    return value.gathered() if isinstance(value, LazyTensor) else value


def _hash(path: str, key: Any) -> int:
    return zlib.crc32(repr((path, key)).encode()) or 1
