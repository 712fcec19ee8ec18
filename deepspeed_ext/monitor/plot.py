"""Draws a run: its gradients on the left, its updates on the right, and under them the figures that it has."""

import itertools
import os
import warnings
from pathlib import Path
from typing import Any

import numpy

from ..errors import ArgumentError, UnsupportedError
from ..log import printable
from .history import History, Run
from .outliers import Array, quietly, relative_to_usual
from .verdict import Verdict, judge

_MOST_ROWS, _MOST_COLUMNS, _MOST_LABELS, _MOST_LINES = 700, 500, 56, 8
_RANGE = 1e-50, 1e50  # wider than fp32, and narrow enough for a logarithmic axis
_ALARM, _FLAG, _UNKNOWN = "#c400c4", "#e08a00", "#c8c8c8"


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


@quietly()
def _draw_run(run: Run, path: Path) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise UnsupportedError("--plot needs matplotlib: pip install matplotlib.") from error

    verdict, panels = judge(run), _panels(run)
    rows = -(-(len(panels) + bool(verdict.unusual)) // 2)
    heights = [min(1.5 + 0.13 * len(run.names), 7.6), *[1.25] * rows]
    figure = Figure(figsize=(13, sum(heights) + 1.6), dpi=100, layout="constrained")
    grid = figure.subplots(1 + rows, 2, sharex=True, height_ratios=heights, squeeze=False)
    titles = "; ".join(cause.title for cause in verdict.causes[:4]) or "nothing stands out"
    figure.suptitle(f"Verdict: {titles}", fontweight="bold")
    if run.names:
        _draw_gradients(grid[0, 0], run)
        _draw_updates(grid[0, 1], run)
        _label_rows(grid[0], run, verdict)
    small = list(grid[1:].flat)
    for axes, (label, lines) in zip(small, panels.items(), strict=False):
        _draw_lines(axes, run, label, lines)
    if verdict.unusual:
        _draw_samples(small[len(panels)], verdict)
    for axes in small[len(panels) + bool(verdict.unusual) :]:
        axes.set_axis_off()
    spikes = run.steps[verdict.spikes.flagged.any(axis=1)]
    for label, steps, colour in (("spike", spikes, _FLAG), ("first NaN or Inf", list(run.nonfinite)[:1], _ALARM)):
        for axes in small[: min(len(panels), 2)] if len(steps) else ():
            style = {"color": colour, "lw": 1, "ls": "--", "zorder": 0, "label": label}
            axes.vlines(steps, 0, 1, transform=axes.get_xaxis_transform(), **style)
    for axes in small:
        if axes.get_legend_handles_labels()[0]:
            axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=4, fontsize=8, frameon=False, borderpad=0)
    for axes in [axes for axes in grid.flat if axes.axison][-2:]:
        axes.set_xlabel("step")
        axes.xaxis.set_tick_params(labelbottom=True)
        axes.xaxis.get_major_locator().set_params(integer=True)
    try:
        figure.savefig(path)
    except (OSError, ValueError, RuntimeError) as error:  # the last for a format that needs TeX
        raise ArgumentError(f"Cannot write the plot to {path}: {error}") from error


def _panels(run: Run) -> dict[str, dict[str, Array]]:
    """Each one's lines by their labels, for the figures that were recorded."""
    is_clipped = (run.global_norms > run.limits).any()
    rates = numpy.unique(run.rates, axis=1, return_index=True)[1]
    panels: dict[str, dict[str, Array]] = {
        "loss": {"": run.losses},
        "global norm": {"": run.global_norms, "clipping limit": run.limits * is_clipped},
        "rate": {f"group {n}" * (len(rates) > 1): run.rates[:, n] for n in sorted(rates)[:_MOST_LINES]},
        "noise scale": {"": run.noise_scales},
        "seconds": {**run.seconds},
    }
    panels = {label: {k: v for k, v in lines.items() if (v > 0).any()} for label, lines in panels.items()}
    return {label: lines for label, lines in panels.items() if lines}


def _draw_lines(axes: Any, run: Run, label: str, lines: dict[str, Array]) -> None:
    for name, values in lines.items():
        axes.plot(run.steps, values.clip(-_RANGE[1], _RANGE[1]), marker="." * (len(values) < 50), lw=1, label=name)
    values = numpy.concatenate(list(lines.values()))
    if not (values < 0).any() and numpy.nanmax(values) > 30 * values[values > 0].min() > _RANGE[0]:
        axes.set_yscale("log", nonpositive="mask")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter("")
    axes.set_title(label, loc="left", fontsize=10, pad=3)
    axes.grid(alpha=0.3)


def _draw_gradients(axes: Any, run: Run) -> None:
    axes.set_title("Gradient norm, in times the parameter's median\nblack: zero; purple: not finite", fontsize=10)
    _draw_heat_map(axes, run, relative_to_usual(run.norms), (0.1, 10), "RdBu_r", _ALARM)


def _draw_updates(axes: Any, run: Run) -> None:
    axes.set_title("Update, as a share of the weight's norm\nblack: zero; grey: not known", fontsize=10)
    usual = numpy.nanmedian(run.updates, axis=0)
    usual = usual[usual > 0]
    low, high = numpy.log10(numpy.quantile(usual, [0, 1]).clip(1e-9, 0.3)) if len(usual) else (-5, -2)
    _draw_heat_map(axes, run, run.updates, (10 ** (low - 0.5), 10 ** (high + 0.5)), "GnBu", _UNKNOWN)


def _draw_heat_map(axes: Any, run: Run, values: Any, limits: tuple[float, float], colours: str, bad: str) -> None:
    from matplotlib import colormaps
    from matplotlib.colors import LogNorm

    # Cells that share a pixel show their largest, so that no spike is lost.
    steps, count = run.steps, len(run.names)
    columns = numpy.arange(0, len(steps), -(-len(steps) // _MOST_COLUMNS))
    rows = numpy.arange(0, count, max(-(-count // _MOST_ROWS), 1))
    cells = numpy.fmax.reduceat(numpy.fmax.reduceat(values, columns, axis=0), rows, axis=1).T.astype(float)
    spacing = (steps[-1] - steps[0]) / (len(steps) - 1) if len(steps) > 1 else 1
    edges = numpy.append(steps[columns], steps[-1] + spacing) - spacing / 2
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about empty data
        mesh = axes.pcolormesh(
            edges,
            numpy.append(rows, count),
            numpy.where(cells == 0, limits[0] / 10, cells.clip(*limits)),
            norm=LogNorm(*limits),
            cmap=colormaps[colours].with_extremes(bad=bad, under="black"),
        )
    axes.figure.colorbar(mesh, cax=axes.inset_axes([1.015, 0, 0.025, 1]), format="{x:g}").ax.yaxis.set_minor_formatter(
        ""
    )
    axes.set_ylim(count, 0)


def _label_rows(pair: Any, run: Run, verdict: Verdict) -> None:
    """The parameters of the first cause that has any get a bar, and their labels a colour."""
    suspects = numpy.isin(run.names, next((list(cause.names) for cause in verdict.causes if cause.names), []))
    modules = _modules(_shortened(run.names))
    shown: dict[float, tuple[str, Any]] = {}
    for name, start, stop in sorted(modules, key=lambda each: not suspects[each[1] : each[2]].any()):  # those first
        if all(abs((start + stop) / 2 - place) >= len(run.names) / _MOST_LABELS for place in shown):
            shown[(start + stop) / 2] = name if len(name) <= 44 else f"…{name[-43:]}", suspects[start:stop].any()
    places = sorted(shown)
    pair[0].set_yticks(places, [shown[place][0] for place in places], fontsize=8, parse_math=False)
    pair[1].set_yticks(places, [""] * len(places))
    for label, place in zip(pair[0].get_yticklabels(), places, strict=True):
        label.set(**{"color": _ALARM, "fontweight": "bold"} if shown[place][1] else {})
    borders = [start for _, start, _ in modules[1:]] if len(modules) <= min(len(run.names) / 2, 100) else []
    for axes in pair:
        across, marked = axes.get_yaxis_transform(), numpy.flatnonzero(suspects)
        axes.hlines(borders, 0, 1, transform=across, color="black", lw=0.4, alpha=0.6)
        axes.vlines([-0.006] * len(marked), marked, marked + 1, transform=across, color=_ALARM, lw=3, clip_on=False)


def _modules(names: list[str]) -> list[tuple[str, int, int]]:
    """Stretches of rows, under the finest modules that there is room to name."""
    if len(names) <= _MOST_LABELS:
        return [(name, row, row + 1) for row, name in enumerate(names)]
    paths, coarser = [name.split(".") for name in names], list[tuple[str, int, int]]()
    for depth in range(1, 31):
        modules, start = [], 0
        for path, members in itertools.groupby(path[:depth] for path in paths):
            modules.append((".".join(path), start, start := start + len(list(members))))
        if len(modules) > _MOST_LABELS:
            return coarser if len(coarser) >= _MOST_LABELS / 8 else modules
        coarser = modules if len(modules) > len(coarser) else coarser
    return coarser


def _shortened(names: list[str]) -> list[str]:
    prefix = os.path.commonprefix(names).rpartition(".")[0] if len(names) > 1 else ""  # noqa: RUF071
    if any(name[len(prefix) + 1 :][:1].isdigit() for name in names):  # "layers.0" says more than "0"
        prefix = prefix.rpartition(".")[0]
    names = [name.removeprefix(prefix).removeprefix(".").removesuffix(".weight") for name in names]
    return [printable(name.removesuffix(".default")) for name in names]


def _draw_samples(axes: Any, verdict: Verdict) -> None:
    """Those that the verdict names get a ring."""
    unusual = verdict.unusual
    ratios = {"norm": [each.norm_ratio for each in unusual], "loss": [each.loss_ratio for each in unusual]}
    for name, values in ratios.items():
        if (shown := numpy.array(values) > 0).any():
            steps = numpy.array([each.step for each in unusual])
            axes.scatter(steps[shown], numpy.clip(values, *_RANGE)[shown], s=7, label=name, linewidths=0)
            axes.set_yscale("log", base=2)
    named = [each for cause in verdict.causes for each in cause.samples]
    rings = [
        (each.step, min(top, _RANGE[1])) for each in named if (top := numpy.fmax(each.norm_ratio, each.loss_ratio)) > 0
    ]
    if rings:
        axes.scatter(*zip(*rings, strict=True), s=70, facecolors="none", edgecolors=_ALARM, label="bad row")
    axes.margins(y=0.15)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.set_title("top samples, in times the median", loc="left", fontsize=10, pad=3)
    axes.grid(alpha=0.3)
