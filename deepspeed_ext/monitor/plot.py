"""Draws a monitor file: a heat map of norms by parameter and step, over the global norm and the noise scale."""

import os
import warnings
from pathlib import Path
from typing import Any

import numpy

from ..errors import ArgumentError, UnsupportedError
from ..log import printable
from .history import History, Run

_MOST_ROWS, _MOST_COLUMNS, _MOST_LABELS = 500, 1000, 40
_RANGE = 1e-50, 1e50  # wider than fp32, and narrow enough for a logarithmic axis
_ALARM = "#e5322d"


def draw(history: History, path: str | os.PathLike[str]) -> list[Path]:
    """Draws the last run, and those of other engines at that time. Returns the files, the last run's first."""
    path, last = Path(path), history.runs[-1]
    if path.name in ("", "..") or path.is_dir():
        raise ArgumentError(f"Cannot write the plot to {path}: it is a folder.")
    if not path.suffix:
        path = path.with_name(f"{path.name.rstrip('.')}.png")
    runs = {path: last}
    for number, run in enumerate(history.runs[:-1], 1):
        if run.last_line > last.first_line:
            runs[path.with_stem(f"{path.stem}.run{number}")] = run
    for file, run in runs.items():
        _draw_run(run, file)
    return list(runs)


def _draw_run(run: Run, path: Path) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise UnsupportedError("--plot needs matplotlib: pip install matplotlib.") from error

    figure = Figure(figsize=(11, 9), dpi=110, layout="constrained")
    heat, norm, noise = figure.subplots(3, sharex=True, height_ratios=(5, 1, 1))
    if run.names:
        _draw_heat_map(figure, heat, run)
    for axes, values, label in (
        (norm, run.global_norms, "global norm"),
        (noise, run.noise_scales, "noise scale\n(samples)"),
    ):
        values = _in_range(values)
        if (values > 0).any():
            axes.semilogy(run.steps, numpy.where(values > 0, values, numpy.nan), marker="." * (len(values) < 50), lw=1)
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter("")
            if numpy.nanmax(values) < 100 * values[values > 0].min():
                axes.yaxis.get_major_locator().set_params(subs=(1, 2, 5))
        else:
            axes.text(0.5, 0.5, "not recorded", transform=axes.transAxes, ha="center", va="center", color="gray")
            axes.set_yticks([])
        axes.set_ylabel(label)
        axes.grid(alpha=0.3)
    if run.nonfinite:
        first = next(iter(run.nonfinite))
        for axes in (heat, norm, noise):
            line = axes.axvline(first, color=_ALARM, lw=1, ls="--")
        norm.legend([line], [f"first NaN or Inf, step {first}"], loc="best", fontsize="small")
    noise.set_xlabel("step")
    noise.xaxis.get_major_locator().set_params(integer=True)
    try:
        figure.savefig(path)
    except (OSError, ValueError, RuntimeError) as error:  # the last for a format that needs TeX
        raise ArgumentError(f"Cannot write the plot to {path}: {error}") from error


def _draw_heat_map(figure: Any, axes: Any, run: Run) -> None:
    from matplotlib import colormaps
    from matplotlib.colors import LogNorm

    # Cells that share a pixel show their largest, so that no spike is lost.
    steps, count = run.steps, len(run.names)
    columns = numpy.arange(0, len(steps), -(-len(steps) // _MOST_COLUMNS))
    rows = numpy.arange(0, count, max(-(-count // _MOST_ROWS), 1))
    cells = _in_range(numpy.fmax.reduceat(numpy.fmax.reduceat(run.norms, columns, axis=0), rows, axis=1).T)
    positive = cells[cells > 0]
    low, high = (numpy.percentile(positive, 0.1), positive.max()) if len(positive) else (1e-8, 1.0)
    spacing = (steps[-1] - steps[0]) / (len(steps) - 1) if len(steps) > 1 else 1
    edges = numpy.append(steps[columns], steps[-1] + spacing) - spacing / 2
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about empty data
        mesh = axes.pcolormesh(
            edges,
            numpy.append(rows, count),
            numpy.where(cells == 0, low / 2, numpy.maximum(cells, low)),
            norm=LogNorm(low, max(high, 10 * low)),
            cmap=colormaps["viridis"].with_extremes(bad=_ALARM, under="black"),
        )
    figure.colorbar(mesh, ax=axes, extend="min", pad=0.01, label="gradient norm (black: zero; red: not finite)")
    labelled = numpy.unique(numpy.linspace(0, count - 1, min(count, _MOST_LABELS)).round().astype(int))
    axes.set_yticks(labelled + 0.5, _shortened([run.names[row] for row in labelled]), fontsize=7, parse_math=False)
    axes.invert_yaxis()
    axes.set_title("Gradient norm of each parameter")


def _in_range(values: Any) -> Any:
    return numpy.where(values > 0, values.clip(*_RANGE), values)


def _shortened(names: list[str]) -> list[str]:
    prefix = os.path.commonprefix(names).rpartition(".")[0] if len(names) > 1 else ""  # noqa: RUF071
    names = [printable(name.removeprefix(prefix).removeprefix(".").removesuffix(".weight")) for name in names]
    return [name if len(name) <= 48 else f"…{name[-47:]}" for name in names]
