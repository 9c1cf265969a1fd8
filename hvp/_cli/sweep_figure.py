"""The picture of a whole sweep: each finding against the argument that varies."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from hvp import DensityResult
from hvp._cli.sweep import Point

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_LINES, _MOST_DENSITIES = 10, 5
_TITLES = {"top": "top eigenvalue", "lowest": "lowest eigenvalue", "trace": "trace"}


class Run(NamedTuple):
    point: Point
    findings: dict[str, Any]
    density: DensityResult | None


class _Mark(NamedTuple):
    x: float
    value: float
    error: float
    converged: bool


def draw(runs: list[Run], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    name, places, ticks = _axis([run.point for run in runs])
    panels: dict[str, dict[str, list[_Mark]]] = {}
    for (point, findings, _), x in zip(runs, places, strict=True):
        others = [f"{other}={point.texts[other]}" for other in point.swept if other != name]
        for layer, part in [("", findings), *findings.get("layers", {}).items()]:
            for stage in (stage for stage in _TITLES if stage in part["stages"]):
                lines = panels.setdefault(_TITLES[stage] + (" by layer" if layer else ""), {})
                pairs = _values(part, stage)[: 1 if layer or others else None]
                for rank, pair in enumerate(np.array(pairs, float), 1):
                    label = [*others, layer, f"λ{rank}" if len(pairs) > 1 else ""]
                    mark = _Mark(x, pair[0], pair[1], part["stages"][stage]["converged"])
                    lines.setdefault(", ".join(filter(None, label)), []).append(mark)

    count = len(panels) + (runs[0].density is not None)
    figure = Figure(figsize=(11, 0.6 + 2.6 * count), layout="constrained")
    figure.suptitle(title, parse_math=False)
    column = figure.subplots(count, squeeze=False)[:, 0]
    for ax, (quantity, lines) in zip(column, panels.items(), strict=False):
        ax.set(xlabel=name, ylabel=quantity)
        _draw_lines(ax, lines)
        _scale(ax, places, ticks)
    for index in np.unique(np.linspace(0, len(runs) - 1, _MOST_DENSITIES).round().astype(int)):
        if (density := runs[index].density) is not None:
            density.plot(column[-1], kind="rank", label=_literal(str(runs[index].point)))
    for ax in (ax for ax in column if ax.get_legend_handles_labels()[0]):
        hidden = len(panels.get(ax.get_ylabel(), ())) > _MOST_LINES
        heading = f"the largest {_MOST_LINES}" if hidden else None
        ax.legend(title=heading, loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=8)
    figure.savefig(path, dpi=130)


def _axis(points: list[Point]) -> tuple[str, list[float], list[str]]:
    """The argument to plot against, each run's place, and the ticks if it is not a number."""

    def merit(name: str) -> tuple[bool, bool, int]:
        is_number = all(type(point.values[name]) in (int, float) for point in points)
        return name == "step", is_number, len({point.texts[name] for point in points})

    name = max(points[0].swept, key=merit)
    if merit(name)[1]:
        return name, [point.values[name] for point in points], []
    ticks = list(dict.fromkeys(point.texts[name] for point in points))
    return name, [ticks.index(point.texts[name]) for point in points], ticks


def _values(part: dict[str, Any], stage: str) -> list[tuple[float | None, float | None]]:
    """Each with its residual or its standard error."""
    if stage == "top":
        return list(zip(part["eigenvalues"], part["residuals"], strict=True))
    names = ("eigenvalue", "residual") if stage == "lowest" else ("value", "stderr")
    return [(part[stage][names[0]], part[stage][names[1]])]


def _draw_lines(ax: "Axes", lines: dict[str, list[_Mark]]) -> None:
    sizes = {
        label: np.nansum([abs(mark.value) for mark in marks]) for label, marks in lines.items()
    }
    largest = sorted(lines, key=lambda label: -sizes[label])[:_MOST_LINES]
    for label in (label for label in lines if label in largest):
        x, values, errors, converged = map(np.array, zip(*sorted(lines[label]), strict=True))
        (line,) = ax.plot(x, values, "o-", markersize=4, label=_literal(label) if label else None)
        ax.vlines(x, values - errors, values + errors, color=line.get_color())
        ax.plot(x[~converged], values[~converged], "o", color=line.get_color(), markerfacecolor="w")


def _scale(ax: "Axes", places: list[float], ticks: list[str]) -> None:
    positive = np.unique([x for x in places if x > 0])
    if ticks:
        ax.set_xticks(range(len(ticks)), ticks, parse_math=False)
    elif len(positive) > 2 and np.median(positive) < positive[-1] / 5 and min(places) >= 0:
        # On a linear axis, most of 0, 10, 100 and 1000 would crowd at the left.
        ax.set_xscale("symlog", linthresh=positive[0])
    elif all(isinstance(x, int) for x in places):
        ax.locator_params("x", integer=True, min_n_ticks=1)


def _literal(label: str) -> str:
    """Matplotlib reads mathematics between dollars, and hides a label that starts with _."""
    return " " + label.replace("$", r"\$")
