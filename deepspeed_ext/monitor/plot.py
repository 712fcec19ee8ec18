"""Draws a monitor file: each parameter's norm against its usual level, over the run's figures and its samples."""

import os
import warnings
from pathlib import Path
from typing import Any

import numpy

from ..errors import ArgumentError, UnsupportedError
from ..log import printable
from .history import History, Run
from .outliers import Unusual, find_spikes, rank_samples, relative_to_usual

_MOST_ROWS, _MOST_COLUMNS, _MOST_LABELS = 500, 1000, 40
_RANGE = 1e-50, 1e50  # wider than fp32, and narrow enough for a logarithmic axis
_ALARM, _FLAG = "#c400c4", "#e08a00"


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

    figure = Figure(figsize=(11, 10), dpi=100, layout="constrained")
    heat, loss, norm, noise, samples = panels = figure.subplots(5, sharex=True, height_ratios=(4.5, 1, 1, 1, 1.5))
    if run.names:
        _draw_heat_map(figure, heat, run)
    for axes, values, label in (
        (loss, run.losses, "loss"),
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
            _say_not_recorded(axes)
        axes.set_ylabel(label)
        axes.grid(alpha=0.3)
    _draw_samples(samples, rank_samples(run))
    flagged, marks = run.steps[find_spikes(run).flagged.any(axis=1)], {}
    for label, steps, colour in (("spike", flagged, _FLAG), ("first NaN or Inf", list(run.nonfinite)[:1], _ALARM)):
        for axes in panels[1:] if len(steps) else ():
            marks[label] = axes.vlines(
                steps, 0, 1, transform=axes.get_xaxis_transform(), color=colour, lw=1, ls="--", zorder=0
            )
    if marks:
        loss.legend(marks.values(), marks, loc="upper right", fontsize="small", ncols=2)
    samples.set_xlabel("step")
    samples.xaxis.get_major_locator().set_params(integer=True)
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
    cells = _in_range(
        numpy.fmax.reduceat(numpy.fmax.reduceat(relative_to_usual(run.norms), columns, axis=0), rows, axis=1).T
    )
    spacing = (steps[-1] - steps[0]) / (len(steps) - 1) if len(steps) > 1 else 1
    edges = numpy.append(steps[columns], steps[-1] + spacing) - spacing / 2
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about empty data
        mesh = axes.pcolormesh(
            edges,
            numpy.append(rows, count),
            numpy.where(cells == 0, 0.01, cells.clip(0.1, 10)),
            norm=LogNorm(0.1, 10),
            cmap=colormaps["RdBu_r"].with_extremes(bad=_ALARM, under="black"),
        )
    label = "times its median (black: zero; purple: not finite)"
    figure.colorbar(mesh, ax=axes, pad=0.01, label=label, ticks=[0.1, 0.3, 1, 3, 10], format="{x:g}")
    labelled = numpy.unique(numpy.linspace(0, count - 1, min(count, _MOST_LABELS)).round().astype(int))
    axes.set_yticks(labelled + 0.5, _shortened([run.names[row] for row in labelled]), fontsize=7, parse_math=False)
    axes.invert_yaxis()
    axes.set_title("Gradient norm of each parameter, against its own usual level")


def _draw_samples(axes: Any, unusual: list[Unusual]) -> None:
    """The ten that the report lists are numbered."""
    axes.set_ylabel("top samples,\ntimes the median")
    ratios = {"norm": [each.norm_ratio for each in unusual], "loss": [each.loss_ratio for each in unusual]}
    ratios = {name: values for name, values in ratios.items() if any(value > 0 for value in values)}
    if not ratios:
        return _say_not_recorded(axes)
    for name, values in ratios.items():
        shown = numpy.where(numpy.array(values) > 0, numpy.clip(values, *_RANGE), numpy.nan)
        axes.scatter([each.step for each in unusual], shown, s=7, label=name, linewidths=0)
    for number, each in enumerate(unusual[:10], 1):
        if (height := numpy.fmax(each.norm_ratio, each.loss_ratio)) > 0:
            axes.annotate(number, (each.step, min(height, _RANGE[1])), (3, 0), textcoords="offset points", fontsize=7)
    axes.set_yscale("log", base=2)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.3)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize="small")


def _say_not_recorded(axes: Any) -> None:
    axes.text(0.5, 0.5, "not recorded", transform=axes.transAxes, ha="center", va="center", color="gray")
    axes.set_yticks([])


def _in_range(values: Any) -> Any:
    return numpy.where(values > 0, values.clip(*_RANGE), values)


def _shortened(names: list[str]) -> list[str]:
    prefix = os.path.commonprefix(names).rpartition(".")[0] if len(names) > 1 else ""  # noqa: RUF071
    names = [printable(name.removeprefix(prefix).removeprefix(".").removesuffix(".weight")) for name in names]
    return [name if len(name) <= 48 else f"…{name[-47:]}" for name in names]
