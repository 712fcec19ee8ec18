"""Finds out what an optimizer needs to see, by stepping copies of it on tiny tensors. It needs no list of names."""

import contextlib
import enum
import functools
import itertools
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from .._torch import TorchDispatchMode
from .miniature import miniature
from .nested import tensors_in
from .split_step import Address, SplitStep, own_random_numbers
from .step_hooks import without_hooks_for_all_optimizers
from .tree import OptimizerTree

Shapes = Mapping[torch.Tensor, torch.Size]

_GRADIENT_SCALES = (1e-2, 1e-3, 1e-2, 30.0, 0.3)  # by step; some optimizers clip large gradients, or raise small ones
_LARGE = 128  # some optimizers factor only dimensions of this size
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


class Verdict(NamedTuple):
    needs: Needs
    failure: str = ""


def try_out(tree: OptimizerTree, shapes: Shapes, device: torch.device) -> Verdict:
    """`shapes` has the parameters to train."""
    if not shapes or type(tree.root) in _ELEMENTWISE:
        return Verdict(Needs.ELEMENTS)
    try:
        with _unnoticed(tree):
            chosen = _representatives(tree, shapes)
            trial = _Trial(tree, {param: _tiny(shapes[param], number) for number, param in enumerate(chosen)}, device)
            if _passes(lambda: trial.plain) or sum(shapes[param].numel() for param in chosen) > _LARGEST_REAL_TRIAL:
                return Verdict(trial.needs())
            trial = _Trial(tree, {param: shapes[param] for param in chosen}, device)  # it may count on, say, heads
            return Verdict(Needs.EVERYTHING if trial.couples() else Needs.PARAMETERS)
    except _Communicates:
        return Verdict(Needs.OTHER_RANKS)
    except Exception as error:
        return Verdict(Needs.UNKNOWN, f"{type(error).__name__}: {error}")


class _Outcome(NamedTuple):
    weights: torch.Tensor  # a row for the start and for each step, of all parameters side by side
    shared: dict[Address, Any]
    state: list[torch.Tensor]

    def state_sizes(self) -> list[int]:
        return sorted(tensor.numel() for tensor in self.state)

    def is_quantized(self) -> bool:
        return any(tensor.dtype.itemsize == 1 and tensor.dtype != torch.bool for tensor in self.state)


class _Trial:
    def __init__(self, tree: OptimizerTree, shapes: Shapes, device: torch.device) -> None:
        self._tree, self._shapes, self._device = tree, shapes, device
        generator = torch.Generator().manual_seed(0)
        self._data = {param: _draw(shape, number, generator) for number, (param, shape) in enumerate(shapes.items())}

    @functools.cached_property
    def plain(self) -> _Outcome:
        """As in one process."""
        outcome = self._run(self._data)
        if not outcome.weights[-1].isfinite().any():
            raise ArithmeticError("all weights became NaN")
        return outcome

    def needs(self) -> Needs:
        if self.couples():
            return Needs.EVERYTHING
        if not (_passes(self._is_alike_as_vectors) and _passes(self._is_alike_in_pieces)):
            return Needs.PARAMETERS
        # Only now: Shampoo would keep the square of each vector's length.
        large = _Trial(self._tree, {param: _large(shape) for param, shape in self._shapes.items()}, self._device)
        return Needs.ELEMENTS if _passes(large._is_alike_as_vectors) else Needs.PARAMETERS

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
        outcome = self._run(self._as_vectors())
        return outcome.state_sizes() == self.plain.state_sizes() and _same_updates(outcome.weights, self.plain.weights)

    def _is_alike_in_pieces(self) -> bool:
        """One copy gets the first half of each parameter, and another the rest."""
        halves = {param: rows.tensor_split(2, dim=1) for param, rows in self._as_vectors().items()}
        pieces = []
        for side in range(2):
            data = {param: both[side] for param, both in halves.items() if both[side].numel()}
            weights = self._run(data).weights if data else self.plain.weights[:, :0]
            pieces.append(weights.split([both[side].shape[1] for both in halves.values()], dim=1))
        joined = torch.cat(list(itertools.chain(*zip(*pieces, strict=True))), dim=1)
        if self.plain.is_quantized():  # the rounding depends on where blocks begin, but is no less right for that
            updates = self.plain.weights.diff(dim=0)
            return bool((joined.diff(dim=0) - updates).abs().sum() <= _QUANTIZED_TOLERANCE * updates.abs().sum())
        return _same_updates(joined, self.plain.weights)

    def _as_vectors(self) -> dict[torch.Tensor, torch.Tensor]:
        return {param: rows.reshape(len(rows), -1) for param, rows in self._data.items()}

    def _run(self, data: Mapping[torch.Tensor, torch.Tensor], own: Sequence[bool] | None = None) -> _Outcome:
        """Each of `data` stacks the first weights and each step's gradient. With `own`, only those are stepped."""
        params = {key: torch.nn.Parameter(rows[0].to(self._device, copy=True)) for key, rows in data.items()}
        for key, param in params.items():
            vars(param).update(self._tree.tags_of(key))
        tree = miniature(self._tree, params)
        _make_ready(tree)
        calls = [list(params)] if own is None else [[key] for key in itertools.compress(params, own)]
        shared: dict[Address, Any] = {}
        weights = [torch.cat([rows[0].flatten() for rows in data.values()])]
        for number in range(1, len(_GRADIENT_SCALES) + 1):
            step = SplitStep(tree)
            for keys in calls:
                for key in keys:
                    params[key].grad = data[key][number].to(self._device, copy=True)
                with own_random_numbers(number, self._device), _Isolation():
                    step.call({params[key] for key in keys})
                for key in keys:
                    params[key].grad = None
            shared |= step.finish()
            weights.append(torch.cat([param.detach().flatten() for param in params.values()]).cpu())
        state = [tensor for _, tensor in tensors_in(tree.states(params.values()))]
        return _Outcome(torch.stack(weights), shared, state)


class _Communicates(BaseException):
    """Passes the handlers that take an exception for a finding."""


class _Isolation(TorchDispatchMode):
    """Stops collectives. Makes noise constant, since which element gets which draw is no dependence on shapes."""

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in operator.namespace:
            raise _Communicates
        result = operator(*args, **(kwargs or {}))
        if torch.Tag.nondeterministic_seeded in operator.tags and isinstance(result, torch.Tensor):
            is_noise = result.is_floating_point() or "randint" in operator.name() or "random" in operator.name()
            return result.fill_(0.5) if is_noise else result
        return result


@contextlib.contextmanager
def _unnoticed(tree: OptimizerTree) -> Iterator[None]:
    untouched = SplitStep(tree)  # a closure in the copy may still count on the original
    with warnings.catch_warnings(), without_hooks_for_all_optimizers(), torch.compiler.set_stance("force_eager"):
        warnings.simplefilter("ignore")
        try:
            yield
        finally:
            untouched.undo()


def _representatives(tree: OptimizerTree, shapes: Shapes) -> list[torch.Tensor]:
    """The two smallest parameters of each kind and number of dimensions, with weight decay and without."""
    decays = {param: bool(group.get("weight_decay")) for group in tree.groups().values() for param in group["params"]}
    kinds = tree.kinds()
    alike: dict[Hashable, list[torch.Tensor]] = {}
    for param, shape in shapes.items():
        alike.setdefault((kinds[param], len(shape), decays[param]), []).append(param)
    return [param for params in alike.values() for param in sorted(params, key=lambda p: shapes[p].numel())[:2]]


def _tiny(shape: torch.Size, number: int) -> torch.Size:
    sizes = (8, 6) if number % 2 else (4, 12)
    return torch.Size([*sizes, 2, *[1] * len(shape)][: len(shape)])


def _large(tiny: torch.Size) -> torch.Size:
    return torch.Size([_LARGE + 2, _LARGE, *tiny[2:]]) if len(tiny) > 1 else tiny


def _draw(shape: torch.Size, number: int, generator: torch.Generator) -> torch.Tensor:
    """Weights whose halves differ in norm, and gradients that partly agree from step to step, as real ones do."""
    weights, trend, *noises = torch.randn(2 + len(_GRADIENT_SCALES), *shape, generator=generator, dtype=torch.float32)
    weights *= torch.linspace(0.02, 0.2, shape.numel()).view(shape)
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
