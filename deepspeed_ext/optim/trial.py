"""Finds out whether an optimizer couples its parameters, by stepping copies of it on tiny tensors."""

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
from .miniature import miniature
from .split_step import Address, SplitStep, own_random_numbers
from .step_hooks import without_step_hooks
from .tree import OptimizerTree

Shapes = Mapping[torch.Tensor, torch.Size]

_GRADIENT_SCALES = (1e-2, 1e-3, 1e-2, 30.0, 0.3)  # by step; some optimizers clip large gradients, or raise small ones
_LARGEST_REAL_TRIAL = 1 << 22
_TOLERANCE = 1e-3  # of the largest update


class Needs(enum.Enum):
    ELEMENTS = "any elements, in any shape"  # never found by a trial
    PARAMETERS = "whole parameters, but any of them"
    EVERYTHING = "all parameters in one call"
    OTHER_RANKS = "the other ranks, in collectives of its own"


class Verdict(NamedTuple):
    needs: Needs
    failure: str = ""  # of the trial, after which only everything is safe


def try_out(tree: OptimizerTree, shapes: Shapes, device: torch.device) -> Verdict:
    """`shapes` has the parameters to train."""
    try:
        with _unnoticed(tree):
            alike = _by_kind(tree, shapes)
            chosen = [param for params in alike for param in sorted(params, key=lambda p: shapes[p].numel())[:2]]
            trial = _Trial(tree, device, {param: _tiny(shapes[param], n) for n, param in enumerate(chosen)})
            if not _passes(lambda: trial.plain) and sum(shapes[p].numel() for p in chosen) <= _LARGEST_REAL_TRIAL:
                trial = _Trial(tree, device, {param: shapes[param] for param in chosen})  # it may count on, say, heads
            return Verdict(Needs.EVERYTHING if trial.couples() else Needs.PARAMETERS)
    except Communicates:
        return Verdict(Needs.OTHER_RANKS)
    except Exception as error:
        return Verdict(Needs.EVERYTHING, f"{type(error).__name__}: {error}")


class _Outcome(NamedTuple):
    weights: torch.Tensor  # a row for the start and for each step, of all parameters side by side
    shared: dict[Address, Any]


class _Trial:
    def __init__(self, tree: OptimizerTree, device: torch.device, shapes: Shapes) -> None:
        self._tree, self._device, self._shapes = tree, device, shapes
        generator = torch.Generator().manual_seed(0)
        self._data = {param: _draw(shape, n, generator) for n, (param, shape) in enumerate(shapes.items())}

    @functools.cached_property
    def plain(self) -> _Outcome:
        """As in one process."""
        outcome = self._run(None)
        if not outcome.weights[-1].isfinite().any():
            raise ArithmeticError("all weights became NaN")
        if torch.equal(outcome.weights[0], outcome.weights[-1]):
            raise ArithmeticError("no weight moved")
        return outcome

    def couples(self) -> bool:
        """Two copies stand for two ranks, and step one parameter at a time."""
        plain, sizes = self.plain, torch.tensor([shape.numel() for shape in self._shapes.values()])

        def is_alike(rank: int) -> bool:
            own = [position % 2 == rank for position in range(len(self._data))]
            outcome, elements = self._run(own), torch.tensor(own).repeat_interleave(sizes)
            return _same_updates(outcome.weights[:, elements], plain.weights[:, elements]) and all(
                _same_number(value, plain.shared.get(address)) for address, value in outcome.shared.items()
            )

        return len(self._data) > 1 and not _passes(lambda: is_alike(0) and is_alike(1))

    def _run(self, own: Sequence[bool] | None) -> _Outcome:
        """Each of the data stacks the first weights and each step's gradient. With `own`, only those are stepped."""
        data = self._data
        with Isolation():
            params = {key: torch.nn.Parameter(rows[0].to(self._device, copy=True)) for key, rows in data.items()}
            for key, param in params.items():
                vars(param).update(self._tree.tags_of(key))
            _make_ready(tree := miniature(self._tree, params))
        calls = [list(params)] if own is None else [[key] for key in itertools.compress(params, own)]
        shared: dict[Address, Any] = {}
        weights = [torch.cat([rows[0].flatten() for rows in data.values()])]
        for number in range(1, len(_GRADIENT_SCALES) + 1):
            step = SplitStep(tree)
            for keys in calls:
                with own_random_numbers(number, self._device), Isolation():
                    for key in keys:
                        params[key].grad = data[key][number].to(self._device, copy=True)
                    step.call({params[key] for key in keys}, tree.root.step)
                for key in keys:
                    params[key].grad = None
            shared |= step.finish()
            weights.append(torch.cat([param.detach().flatten() for param in params.values()]).cpu())
        return _Outcome(torch.stack(weights), shared)


@contextlib.contextmanager
def _unnoticed(tree: OptimizerTree) -> Iterator[None]:
    untouched = SplitStep(tree)  # a closure in the copy may still count on the original
    with warnings.catch_warnings(), without_step_hooks(()), torch.compiler.set_stance("force_eager"):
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
