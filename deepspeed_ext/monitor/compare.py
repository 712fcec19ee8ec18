"""Tells where two runs part by more than rounding."""

import numpy

from ..log import listing, printable
from .history import Run

# Relative. Rounding also grows from step to step, so these are far above a single operation's.
TOLERANCES = {"float64": 1e-3, "float32": 1e-3, "float16": 2e-2, "bfloat16": 5e-2}
_FLOOR = 1e-2  # of the median parameter's norm: a far smaller one is mostly rounding
_SHOWN = 10


def write_comparison(first: Run, second: Run) -> str:
    steps, *rows = numpy.intersect1d(first.steps, second.steps, return_indices=True)
    columns = [{name: column for column, name in enumerate(run.names)} for run in (first, second)]
    names = [name for name in first.names if name in columns[1]]
    lines = [
        f"Parameters only in the {which} run: {listing(only, most=3)}"
        for which, own, other in (("first", *columns), ("second", *columns[::-1]))
        if (only := [name for name in own if name not in other])
    ]
    if not len(steps):
        spans = " and ".join(f"{run.steps[0]} to {run.steps[-1]}" for run in (first, second))
        return "\n".join([*lines, f"The runs have recorded no step in common: they have {spans}."])
    groups = min(run.rates.shape[1] for run in (first, second))
    overall = ["the loss", "the global norm", *(f"the rate of group {group}" for group in range(groups))]
    a, b = (
        numpy.column_stack(
            [
                run.losses,
                run.global_norms,
                run.rates[:, :groups],
                run.norms[:, [at[name] for name in names]],
            ]
        )[own]
        for run, own, at in zip((first, second), rows, columns, strict=True)
    )
    tolerance = max(TOLERANCES.get(run.dtype, TOLERANCES["bfloat16"]) for run in (first, second))
    differences = _differences(a, b, len(overall))
    lines.append(f"Steps in common: {len(steps)}, from {steps[0]} to {steps[-1]}. Parameters in common: {len(names)}.")
    if not (parted := numpy.flatnonzero((differences > tolerance).any(axis=1))).size:
        return "\n".join(
            [*lines, f"The runs agree: no figure differs by more than {differences.max():.2g} of its size."]
        )
    row, labels = parted[0], [*overall, *map(printable, names)]
    lines.append(f"The runs part at step {steps[row]}, by more than {tolerance:g} of a figure's size.")
    if row:
        lines.append(f"Up to step {steps[row - 1]}, the largest difference was {differences[:row].max():.2g}.")
    differing = [
        column for column in numpy.argsort(-differences[row], kind="stable") if differences[row, column] > tolerance
    ]
    params = [column for column in differing if column >= len(overall)]
    shown = [*sorted(set(differing) - set(params)), *params[:_SHOWN]]
    width = max(len(labels[column]) for column in shown)
    lines += [f"  {labels[column]:{width}}  {a[row, column]:.4g} against {b[row, column]:.4g}" for column in shown]
    lines.append(f"Parameters whose gradient norms differ there: {len(params)} of {len(names)}.")
    return "\n".join(lines)


def _differences(a: numpy.ndarray, b: numpy.ndarray, first_param: int) -> numpy.ndarray:
    """Relative. A figure that only one run has as finite differs, unless the other run never recorded it."""
    with numpy.errstate(all="ignore"):
        sizes = numpy.nan_to_num(numpy.fmax(abs(a), abs(b)))
        if sizes.shape[1] > first_param:
            norms = sizes[:, first_param:]
            numpy.maximum(norms, _FLOOR * numpy.median(norms, axis=1, keepdims=True), out=norms)
        differences = numpy.nan_to_num(abs(a - b) / sizes)
    is_recorded = numpy.isfinite(a).any(axis=0) & numpy.isfinite(b).any(axis=0)
    is_recorded[1] = True
    return numpy.where((numpy.isnan(a) != numpy.isnan(b)) & is_recorded, numpy.inf, differences)
