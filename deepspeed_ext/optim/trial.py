"""Finds out what an optimizer needs to see, by stepping copies of it. It needs no list of names.

It gets flat slices only if it is shown to be right on them: on tiny tensors, and at each of the model's shapes. A shape
needs no numbers of its own if the optimizer runs the same operations on it as on a tiny tensor.
"""

import contextlib
import enum
import functools
import io
import itertools
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from .isolation import Communicates, Isolation
from .miniature import Hooks, miniature
from .nested import tensors_in
from .split_step import Address, SplitStep, own_random_numbers
from .step_hooks import step_hooks_of, without_hooks_for_all_optimizers
from .tree import OptimizerTree

Shapes = Mapping[torch.Tensor, torch.Size]

_GRADIENT_SCALES = (1e-2, 1e-3, 1e-2, 30.0, 0.3)  # by step; some optimizers clip large gradients, or raise small ones
_LARGEST_REAL_TRIAL = 1 << 22
_TOLERANCE = 1e-3  # of the largest update
_QUANTIZED_TOLERANCE = 0.1  # of the mean update

# These need no trial. It would find the same, and they are what most programs use.
_ELEMENTWISE = [
    getattr(torch.optim, name)
    for name in "ASGD Adadelta Adagrad Adam AdamW Adamax NAdam RAdam RMSprop Rprop SGD SparseAdam".split()
]


class Needs(enum.Enum):
    ELEMENTS = "any elements, in any shape"
    PARAMETERS = "whole parameters, but any of them"
    EVERYTHING = "all parameters in one call"
    OTHER_RANKS = "the other ranks, in collectives of its own"
    UNKNOWN = "a trial that it does not fail"


class Counts(enum.IntEnum):
    """What each call of `step()` advances. With flat slices, DeepSpeed makes several calls for one update."""

    NOTHING = 0
    GROUP_IN_USE = 1
    EVERY_GROUP = 2  # also one that shows no parameters
    OPTIMIZER = 3


class Verdict(NamedTuple):
    needs: Needs
    failure: str = ""
    counts: Counts = Counts.NOTHING


def try_out(tree: OptimizerTree, shapes: Shapes, device: torch.device) -> Verdict:
    """`shapes` has the parameters to train."""
    hooks = {path: own for path, member in tree.members.items() if any(own := step_hooks_of(member))}
    if not shapes or type(tree.root) is torch.optim.SparseAdam:
        return Verdict(Needs.ELEMENTS)
    plain = Verdict(Needs.ELEMENTS) if type(tree.root) in _ELEMENTWISE else _try(tree, shapes, device, {})
    if not hooks or plain.needs not in (Needs.ELEMENTS, Needs.PARAMETERS):
        return plain
    hooked = _try(tree, shapes, device, hooks)
    if hooked.needs in (Needs.UNKNOWN, Needs.OTHER_RANKS):
        cause = f"in a step hook, {hooked.failure or 'a collective'}"
        return Verdict(Needs.UNKNOWN, cause, plain.counts) if plain.needs is Needs.ELEMENTS else plain
    return hooked


def _try(tree: OptimizerTree, shapes: Shapes, device: torch.device, hooks: Hooks) -> Verdict:
    try:
        with _unnoticed(tree):
            alike = _by_kind(tree, shapes)
            chosen = [param for params in alike for param in sorted(params, key=lambda p: shapes[p].numel())[:2]]
            make = functools.partial(_Trial, tree, device, hooks)
            trial = make({param: _tiny(shapes[param], number) for number, param in enumerate(chosen)})
            if not _passes(lambda: trial.plain) and sum(shapes[p].numel() for p in chosen) <= _LARGEST_REAL_TRIAL:
                trial = make({param: shapes[param] for param in chosen})  # it may count on, say, heads
                return Verdict(Needs.EVERYTHING if trial.couples() else Needs.PARAMETERS)
            if trial.couples():
                return Verdict(Needs.EVERYTHING)
            # Real shapes only now: Shampoo would keep the square of each vector's length.
            if not trial.is_elementwise() or not all(_is_elementwise_at(make, params, shapes) for params in alike):
                return Verdict(Needs.PARAMETERS)
            return Verdict(Needs.ELEMENTS, counts=trial.counts())
    except Communicates:
        return Verdict(Needs.OTHER_RANKS)
    except Exception as error:
        return Verdict(Needs.UNKNOWN, f"{type(error).__name__}: {error}")


def _is_elementwise_at(make: Callable[[Shapes], "_Trial"], params: list[torch.Tensor], shapes: Shapes) -> bool:
    """Tries one real shape for each code path that tiny tensors do not take. Raises if some path is left untried."""

    def path_of(shape: torch.Size) -> Hashable:
        return make({params[0]: shape}).code_path()

    own = sorted({shapes[param] for param in params}, key=torch.Size.numel)
    tiny = _tiny(own[0], 0)
    tried = {path_of(tiny)} - {None}
    if not tried:  # it cannot run without data, so all paths are unknown
        own = list(dict.fromkeys([max(own, key=lambda shape: min(shape, default=1)), own[-1]]))
    for shape in [torch.Size([130, 128, *tiny[2:]])] * (len(tiny) > 1) + own:  # as earlier releases have judged
        if (path := path_of(shape) if tried else None) in tried:
            continue
        smaller = shape
        while smaller.numel() > _LARGEST_REAL_TRIAL:
            longest = smaller.index(max(smaller))
            smaller = torch.Size(size // 2 if dim == longest else size for dim, size in enumerate(smaller))
        if not make({params[0]: smaller}).is_elementwise():
            return False
        if smaller != shape and (path is None or path_of(smaller) != path):
            raise MemoryError(f"its weights of shape {tuple(shape)} are too large to try")
        tried |= {path} - {None}
    return True


class _Outcome(NamedTuple):
    weights: torch.Tensor  # a row for the start and for each step, of all parameters side by side
    shared: dict[Address, Any]
    counters: list[Address]  # what the last step still changed
    state: list[torch.Tensor]

    def state_sizes(self) -> list[int]:
        return sorted(tensor.numel() for tensor in self.state)

    def is_quantized(self) -> bool:
        return any(tensor.dtype.itemsize == 1 and tensor.dtype != torch.bool for tensor in self.state)


class _Trial:
    def __init__(self, tree: OptimizerTree, device: torch.device, hooks: Hooks, shapes: Shapes) -> None:
        self._tree, self._device, self._hooks, self._shapes = tree, device, hooks, shapes

    @functools.cached_property
    def _data(self) -> dict[torch.Tensor, torch.Tensor]:
        generator = torch.Generator().manual_seed(0)
        return {param: _draw(shape, number, generator) for number, (param, shape) in enumerate(self._shapes.items())}

    @functools.cached_property
    def plain(self) -> _Outcome:
        """As in one process."""
        outcome = self._run(self._data)
        if not outcome.weights[-1].isfinite().any():
            raise ArithmeticError("all weights became NaN")
        if torch.equal(outcome.weights[0], outcome.weights[-1]):
            raise ArithmeticError("no weight moved")
        return outcome

    def is_elementwise(self) -> bool:
        return _passes(self._is_alike_as_vectors) and _passes(self._is_alike_in_pieces)

    def counts(self) -> Counts:
        if not self.plain.counters:
            return Counts.NOTHING
        if any("param_groups" not in path for path, _ in self.plain.counters):
            return Counts.OPTIMIZER
        step = SplitStep(self._copy({key: rows[0].to(self._device, copy=True) for key, rows in self._data.items()})[0])
        _passes(lambda: step.call(()))
        return Counts.EVERY_GROUP if step.finish() else Counts.GROUP_IN_USE

    def code_path(self) -> Hashable:
        """The operations of a few steps on tensors that have only shapes, or None if the optimizer needs data."""
        try:
            with own_random_numbers(0, self._device), Isolation(bool(self._hooks)) as isolation:
                tree, params = self._copy({key: torch.empty(size, device="meta") for key, size in self._shapes.items()})
                isolation.code_path.clear()
                for _ in _GRADIENT_SCALES:
                    for param in params.values():
                        param.grad = torch.empty_like(param)
                    tree.root.step()
        except Exception:
            return None
        return tuple(isolation.code_path) or None

    def couples(self) -> bool:
        """Two copies stand for two ranks, and step one parameter at a time."""
        plain, sizes = self.plain, torch.tensor([shape.numel() for shape in self._shapes.values()])

        def is_alike(rank: int) -> bool:
            own = [position % 2 == rank for position in range(len(self._data))]
            outcome, elements = self._run(self._data, own), torch.tensor(own).repeat_interleave(sizes)
            return _same_updates(outcome.weights[:, elements], plain.weights[:, elements]) and all(
                _same_number(value, plain.shared.get(address)) for address, value in outcome.shared.items()
            )

        return len(self._data) > 1 and not _passes(lambda: is_alike(0) and is_alike(1))

    def _is_alike_as_vectors(self) -> bool:
        """The sizes of the state give away an optimizer that uses shapes only after a warm-up."""
        outcome = self._run(self._as_vectors(), as_slices=True)
        return outcome.state_sizes() == self.plain.state_sizes() and _same_updates(outcome.weights, self.plain.weights)

    def _is_alike_in_pieces(self) -> bool:
        """One copy gets the first half of each parameter, and another the rest."""
        halves = {param: rows.tensor_split(2, dim=1) for param, rows in self._as_vectors().items()}
        pieces = []
        for side in range(2):
            data = {param: both[side] for param, both in halves.items() if both[side].numel()}
            weights = self._run(data, as_slices=True).weights if data else self.plain.weights[:, :0]
            pieces.append(weights.split([both[side].shape[1] for both in halves.values()], dim=1))
        joined = torch.cat(list(itertools.chain(*zip(*pieces, strict=True))), dim=1)
        if self.plain.is_quantized():  # the rounding depends on where blocks begin, but is no less right for that
            updates = self.plain.weights.diff(dim=0)
            return bool((joined.diff(dim=0) - updates).abs().sum() <= _QUANTIZED_TOLERANCE * updates.abs().sum())
        return _same_updates(joined, self.plain.weights)

    def _as_vectors(self) -> dict[torch.Tensor, torch.Tensor]:
        return {param: rows.reshape(len(rows), -1) for param, rows in self._data.items()}

    def _copy(self, weights: Mapping[Any, torch.Tensor], as_slices: bool = False) -> tuple[OptimizerTree, Any]:
        """Flat slices have neither the attributes of parameters nor the state that the constructor has made."""
        params = {key: torch.nn.Parameter(weight) for key, weight in weights.items()}
        for key, param in () if as_slices else params.items():
            vars(param).update(self._tree.tags_of(key))
        tree = miniature(self._tree, params, self._hooks, with_state=not as_slices)
        _make_ready(tree)
        return tree, params

    def _run(
        self, data: Mapping[torch.Tensor, torch.Tensor], own: Sequence[bool] | None = None, as_slices: bool = False
    ) -> _Outcome:
        """Each of `data` stacks the first weights and each step's gradient. With `own`, only those are stepped."""
        isolation = Isolation(guards_writes=bool(self._hooks))
        with isolation:
            tree, params = self._copy(
                {key: rows[0].to(self._device, copy=True) for key, rows in data.items()}, as_slices
            )
        calls = [list(params)] if own is None else [[key] for key in itertools.compress(params, own)]
        shared: dict[Address, Any] = {}
        weights = [torch.cat([rows[0].flatten() for rows in data.values()])]
        for number in range(1, len(_GRADIENT_SCALES) + 1):
            step = SplitStep(tree)
            for keys in calls:
                with own_random_numbers(number, self._device), isolation:
                    for key in keys:
                        params[key].grad = data[key][number].to(self._device, copy=True)
                    step.call({params[key] for key in keys})
                for key in keys:
                    params[key].grad = None
            shared |= (written := step.finish())
            weights.append(torch.cat([param.detach().flatten() for param in params.values()]).cpu())
        state = [tensor for _, tensor in tensors_in(tree.states(params.values()))]
        return _Outcome(torch.stack(weights), shared, list(written), state)


@contextlib.contextmanager
def _unnoticed(tree: OptimizerTree) -> Iterator[None]:
    untouched = SplitStep(tree)  # a closure in the copy may still count on the original
    with warnings.catch_warnings(), without_hooks_for_all_optimizers(), torch.compiler.set_stance("force_eager"):
        warnings.simplefilter("ignore")
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                yield
        finally:
            untouched.undo()


def _by_kind(tree: OptimizerTree, shapes: Shapes) -> list[list[torch.Tensor]]:
    """Parameters are alike in their kind and number of dimensions, and in which options and attributes are 0 or 1."""

    def levels(values: Mapping[Any, Any]) -> Hashable:
        return tuple((key, n == 0, n == 1) for key, n in values.items() if isinstance(n, int | float) and key != "lr")

    options = {param: levels(group) for group in tree.groups().values() for param in group["params"]}
    kinds = tree.kinds()
    alike: dict[Hashable, list[torch.Tensor]] = {}
    for param, shape in shapes.items():
        alike.setdefault((kinds[param], len(shape), options[param], levels(tree.tags_of(param))), []).append(param)
    return list(alike.values())


def _tiny(shape: torch.Size, number: int) -> torch.Size:
    sizes = (8, 6) if number % 2 else (4, 12)
    return torch.Size([*sizes, 2, *[1] * len(shape)][: len(shape)])


def _draw(shape: torch.Size, number: int, generator: torch.Generator) -> torch.Tensor:
    """Weights whose halves differ in norm, and gradients that partly agree from step to step, as real ones do."""
    weights, trend, *noises = torch.randn(2 + len(_GRADIENT_SCALES), *shape, generator=generator, dtype=torch.float32)
    weights *= torch.linspace(0.02, 0.2, shape.numel()).view(shape)
    weights.view(-1)[1:2] = 0  # where no update is too small to show
    grads = [(trend + noise) * scale * (1 + number) for noise, scale in zip(noises, _GRADIENT_SCALES, strict=True)]
    if row := list(range(1, len(shape))):  # orthogonal to the weights, as before a normalisation: AdamP looks for that
        for grad in grads[0], grads[2]:
            grad -= weights * (grad * weights).sum(row, keepdim=True) / weights.square().sum(row, keepdim=True)
    return torch.stack([weights, *grads])


def _make_ready(tree: OptimizerTree) -> None:
    """A warm-up starts at a learning rate of zero, and schedule-free optimizers start in evaluation mode."""
    for group in tree.groups().values():
        if isinstance(lr := group.get("lr"), int | float | torch.Tensor):
            wanted = max(float(lr), float(group.get("initial_lr") or 0), 1e-2)
            group["lr"] = lr.fill_(wanted) if isinstance(lr, torch.Tensor) else wanted
    if callable(train := getattr(tree.root, "train", None)):
        train()


def _passes(check: Callable[[], object]) -> bool:
    try:
        return bool(check())
    except Exception:
        return False


def _same_updates(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    """Step by step, so that a large update does not hide a small one."""
    actual, expected = actual.nan_to_num(0, 0, 0), expected.nan_to_num(0, 0, 0)
    updates, rounding = expected.diff(dim=0), 4 * torch.finfo(torch.float32).eps * expected.abs()
    allowed = _TOLERANCE * updates.abs().amax(dim=1, keepdim=True) + rounding[1:] + rounding[:-1]
    return bool(((actual.diff(dim=0) - updates).abs() <= allowed).all())


def _same_number(actual: Any, expected: Any) -> bool:
    """A sum over parameters, such as Prodigy's, shows here long before it shows in the weights."""
    if not isinstance(actual, float | torch.Tensor):
        return True
    return torch.allclose(torch.as_tensor(actual), torch.as_tensor(expected), rtol=_TOLERANCE, atol=0, equal_nan=True)
