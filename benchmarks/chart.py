"""Draws the step times of a results file."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

COLOURS = {"ours": "#1f77b4", "stock": "#e8883a"}
LABELS = {"ours": "deepspeed_ext, stage", "stock": "DeepSpeed, stage"}
TITLES = {"dense": "Dense, 32 tokens", "lora": "LoRA, 32 tokens", "dense, 512 tokens": "Dense, 512 tokens"}


def draw(results: dict[str, Any], path: Path) -> None:
    cases = results["step"]
    figure = Figure(figsize=(4 * len(cases) + 1, 4.2), dpi=100, layout="constrained")
    for axes, (case, rows) in zip(
        figure.subplots(1, len(cases), sharey=True, squeeze=False)[0], cases.items(), strict=True
    ):
        rows = {name: row for name, row in rows.items() if "," not in name}
        kinds = [name.split()[0] for name in rows]
        medians = [row["median_ms"] for row in rows.values()]
        spread = [[abs(row[edge] - row["median_ms"]) for row in rows.values()] for edge in ("p10_ms", "p90_ms")]
        labels = [name.replace(kind, LABELS.get(kind, kind)) for name, kind in zip(rows, kinds, strict=True)]
        colours = [COLOURS.get(kind, "#a0a0a0") for kind in kinds]
        axes.bar_label(axes.barh(labels, medians, xerr=spread, color=colours, ecolor="#444"), fmt="%.0f", padding=3)
        axes.set(title=TITLES[case], xlabel="ms per step (median, 10th to 90th percentile)")
        axes.margins(x=0.15)
        axes.spines[["top", "right"]].set_visible(False)
    axes.invert_yaxis()
    figure.suptitle(f"{results['ranks']} ranks on {results['hardware']}", fontsize="medium")
    figure.savefig(path)
