"""The report's figures: a panel for each task, and a colour for each method."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from commrl.pipelines.report.analysis import Analysis, Row
from commrl.pipelines.run.metrics import judged_return
from commrl.pipelines.statistics import Estimate, mean_interval
from commrl.pipelines.study.folder import UNSTRESSED

MAX_TASKS, MAX_METHODS = 12, 20  # in a figure; the tables have all
STYLE: Any = {
    "text.parse_math": False,  # a name with dollar signs is not a formula
    "pdf.fonttype": 42,
    "font.size": 9,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titley": 1.0,
}
_PANEL_INCHES = (4.2, 3.1)
_CURVE_POINTS = 50

Colour = tuple[float, float, float, float]
Painter = Callable[[Axes, Row, Colour, int], None]


@dataclass(frozen=True)
class Chart:
    name: str
    title: str
    caption: str
    figure: Figure


def charts(analysis: Analysis) -> Iterator[Chart]:
    """Each figure that the runs have data for. Draw and save them under `STYLE`."""
    labels = list(dict.fromkeys(row.label for row in analysis.rows))[:MAX_METHODS]
    palette = mpl.colormaps["tab20"]
    colours = {name: palette(2 * i % 20 + i // 10) for i, name in enumerate(labels)}
    arenas = list(analysis.by_arena().items())[:MAX_TASKS]
    for name, title, caption, axis_names, paint, applies in _kinds(analysis):
        shown = {a: [r for r in rows if r.label in colours and applies(r)] for a, rows in arenas}
        if shown := {arena: rows for arena, rows in shown.items() if rows}:
            drawn = {row.label: colours[row.label] for rows in shown.values() for row in rows}
            figure, panels = _canvas(len(shown), drawn)
            for axes, (arena, rows) in zip(panels, shown.items(), strict=True):
                axes.set(title=_short(arena), xlabel=axis_names[0], ylabel=axis_names[1])
                for row in rows:
                    paint(axes, row, colours[row.label], labels.index(row.label))
            yield Chart(name, title, caption, figure)
    if len(arenas) > 1 and (overall := [name for name in labels if name in analysis.overall]):
        figure, (axes,) = _canvas(1, {name: colours[name] for name in overall})
        axes.set(ylabel="interquartile mean", xticks=[])
        for place, name in enumerate(overall):
            _points(axes, place, analysis.overall[name], colours[name])
        caption = "Returns scaled from 0 for each task's worst run to 1 for its best."
        yield Chart("overall", "Across tasks", caption, figure)


def _kinds(
    analysis: Analysis,
) -> Iterator[tuple[str, str, str, tuple[str, str], Painter, Callable[[Row], bool]]]:
    def always(row: Row) -> bool:
        return True

    def reports(row: Row) -> bool:
        return "true_reports" in row.first.curves

    caption = "Evaluations during training."
    yield "curves", "Learning curves", caption, ("frames", "return"), _curve("return"), always
    caption = "The last evaluation. Each faint dot is a seed."
    yield "final", "Final scores", caption, ("", "return"), _final, always
    yield (
        "difference",
        f"Difference from {analysis.baseline}",
        "Paired by seed, where seeds decide the episodes.",
        ("", "difference in return"),
        _difference,
        lambda row: row.difference is not None,
    )
    caption = "All that the team sends, scores and keys included."
    yield "bits", "Return against bits", caption, ("bits per step", "return"), _bits, always
    stressed = (name for row in analysis.rows for name in row.first.stress if name != UNSTRESSED)
    for setting in dict.fromkeys(name.partition("=")[0] for name in stressed):
        whose = "honest agents' return" if setting.startswith("liars.") else "return"
        yield (
            "stress-" + "".join(c if c.isalnum() else "-" for c in setting),
            f"Robustness to {setting}",
            "The trained team, evaluated under a change that it did not train with.",
            (setting, whose),
            _stress(setting),
            lambda row, setting=setting: len(_stress_names(row, setting)) > 1,  # type: ignore[misc]
        )
    caption = "A liar's if there is one, or else the last agent's. All agents' sum to zero."
    yield "synchrony", "Synchrony", caption, ("frames", "synchrony"), _synchrony, reports
    names, caption = ("frames", "share of true reports"), "The share of open gates."
    yield "true-reports", "True reports", caption, names, _curve("true_reports"), reports


def _canvas(count: int, colours: dict[str, Colour]) -> tuple[Figure, list[Axes]]:
    """Panels above a legend. Margins are fixed, since fitting them would draw everything twice."""
    columns = min(count, 3)
    rows, width = math.ceil(count / columns), max(5.6, columns * _PANEL_INCHES[0])
    longest = max(len(_short(name)) for name in colours)
    per_line = max(1, int(width / (0.6 + 0.075 * longest)))
    foot = 0.65 + 0.2 * math.ceil(len(colours) / per_line)
    height = rows * _PANEL_INCHES[1] + foot - 0.4
    figure = Figure(figsize=(width, height))
    figure.subplots_adjust(
        0.8 / width, foot / height, 1 - 0.2 / width, 1 - 0.3 / height, 0.28, 0.42
    )
    handles = [Line2D([], [], color=colour, marker="o") for colour in colours.values()]
    names = list(map(_short, colours))
    figure.legend(handles, names, loc="lower center", ncols=per_line, frameon=False)
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def _curve(column: str) -> Painter:
    def paint(axes: Axes, row: Row, colour: Colour, place: int) -> None:
        runs = [run.curves for run in row.seeds.values() if column in run.curves]
        first, last = max(run["frames"][0] for run in runs), min(run["frames"][-1] for run in runs)
        frames = np.linspace(min(first, last), last, _CURVE_POINTS)
        mean = mean_interval([np.interp(frames, run["frames"], run[column]) for run in runs])
        axes.plot(frames, mean.value, color=colour, marker="o" if first >= last else "")
        axes.fill_between(frames, mean.low, mean.high, color=colour, alpha=0.18, linewidth=0)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))

    return paint


def _synchrony(axes: Axes, row: Row, colour: Colour, place: int) -> None:
    agents = [name for name in row.first.curves if name.startswith("synchrony/")]
    liar = f"synchrony/{row.first.settings.get('liars.first')}"
    _curve(liar if liar in agents else agents[-1])(axes, row, colour, place)


def _final(axes: Axes, row: Row, colour: Colour, place: int) -> None:
    seeds = [run.scores["return"] for run in row.seeds.values()]
    axes.plot([place + 0.15] * len(seeds), seeds, ".", color=colour, alpha=0.4)
    _points(axes, place, row.scores["return"], colour)
    axes.set(xticks=[], xmargin=0.2)


def _difference(axes: Axes, row: Row, colour: Colour, place: int) -> None:
    assert row.difference is not None
    if not axes.lines:
        axes.axhline(0, color="black", linewidth=0.8)
    _points(axes, place, row.difference, colour)
    axes.set(xticks=[], xmargin=0.2)


def _bits(axes: Axes, row: Row, colour: Colour, place: int) -> None:
    if not axes.lines:
        axes.set_xscale("symlog", linthresh=1)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.minorticks_off()
        axes.set_xlim(-0.5, 10)
    bits = row.scores["bits_per_step"].value
    axes.set_xlim(right=max(axes.get_xlim()[1], 3 * bits))
    _points(axes, bits, row.scores["return"], colour)


def _stress_names(row: Row, setting: str) -> list[str]:
    names = [name for name in row.first.stress if name.partition("=")[0] in (UNSTRESSED, setting)]
    return [name for name in names if all(name in run.stress for run in row.seeds.values())]


def _stress(setting: str) -> Painter:
    def paint(axes: Axes, row: Row, colour: Colour, place: int) -> None:
        names = _stress_names(row, setting)
        scores = [[run.stress[name] for name in names] for run in row.seeds.values()]
        mean = mean_interval([list(map(judged_return, run)) for run in scores])
        ticks = [name.partition("=")[2] or "as trained" for name in names]
        _points(axes, ticks, mean, colour, "-" if not setting.endswith("kind") else ":")

    return paint


def _points(axes: Axes, x: Any, estimate: Estimate, colour: Colour, line: str = "") -> None:
    at = x if isinstance(x, list) else [x]
    value, low, high = map(np.atleast_1d, estimate)
    axes.plot(at, value, marker="o", linestyle=line, color=colour)
    ends = np.stack([low, high, low * np.nan], 1).flatten()
    axes.plot([place for place in at for _ in range(3)], ends, color=colour, marker="_")


def _short(name: str) -> str:
    return name if len(name) <= 48 else f"{name[:23]}…{name[-24:]}"
