"""A chart as a figure. Draw and save it under `plotting.STYLE`."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator, SymmetricalLogLocator

from commrl.pipelines import plotting
from commrl.pipelines.report.figures import Chart, Series

NARROWEST_PANEL, PANEL_HEIGHT, LONE_PANEL_HEIGHT = 1.6, 1.3, 1.9  # inches
LETTER, LEGEND_LINE, LEGEND_HANDLE = 0.056, 0.15, 0.45  # inches, at the style's font size
MARKERS_ON_A_LINE = 4
SPREAD = 0.4  # of the methods round a named place


def draw(chart: Chart, labels: Sequence[str], width: float) -> Figure:
    """A method's look follows its place in `labels`, so it is the same in every figure."""
    panels = list(dict.fromkeys(series.panel for series in chart.series))
    drawn = [label for label in labels if any(series.label == label for series in chart.series)]
    columns = max(1, min(len(panels), int(width / NARROWEST_PANEL)))
    rows = math.ceil(len(panels) / columns)
    names = [plotting.wrapped(label, int((width - LEGEND_HANDLE) / LETTER)) for label in drawn]
    widest = LEGEND_HANDLE + LETTER * max(len(line) for name in names for line in name.split("\n"))
    per_line = max(1, int(width / widest))
    legend = LEGEND_LINE * math.ceil(sum(1 + name.count("\n") for name in names) / per_line)
    height = rows * (PANEL_HEIGHT if columns > 1 else LONE_PANEL_HEIGHT) + legend + 0.2
    figure = Figure(figsize=(width, height), layout="constrained")
    for index, panel in enumerate(panels):
        axes, own = (
            figure.add_subplot(rows, columns, index + 1),
            [x for x in chart.series if x.panel == panel],
        )
        axes.set_title(
            plotting.wrapped(panel.replace("/", "/ "), int(width / columns / LETTER) - 6).replace(
                "/ ", "/"
            )
        )
        if index % columns == 0 or len({series.measure for series in chart.series}) > 1:
            axes.set_ylabel(own[0].measure)
        if index + columns >= len(panels):
            axes.set_xlabel(chart.across)
        if chart.level is not None:
            axes.axhline(chart.level, color="grey", linewidth=0.6)
        for series in own:
            look = plotting.look(labels.index(series.label))
            _paint(axes, chart, series, look, drawn.index(series.label), len(drawn), own)
        _scale(axes, chart, own, len(drawn), columns > 1)
    lined: dict[str, Any] = {} if chart.kind in ("lines", "places") else {"linestyle": ""}
    handles = [Line2D([], [], **plotting.look(labels.index(name)) | lined) for name in drawn]
    figure.legend(handles, names, loc="outside lower center", ncols=per_line)
    return figure


def _places(own: list[Series]) -> list[str]:
    return list(dict.fromkeys(place for series in own for place in series.x))


def _paint(
    axes: Axes,
    chart: Chart,
    series: Series,
    look: dict[str, Any],
    rank: int,
    count: int,
    own: list[Series],
) -> None:
    value, low, high = map(np.atleast_1d, series.y)
    if chart.kind == "lines":
        every = len(value) // MARKERS_ON_A_LINE + 1
        axes.plot(series.x, value, **look, markevery=(rank * every // count, every))
        axes.fill_between(series.x, low, high, color=look["color"], alpha=0.15, linewidth=0)
        return
    if chart.kind == "places":
        x = np.array(list(map(_places(own).index, series.x))) + SPREAD * (
            (rank + 0.5) / count - 0.5
        )
    else:
        x = np.array(series.x if chart.kind == "bits" else [rank])
    axes.plot(x, value, **look)
    axes.plot(x.repeat(3), np.stack([low, high, low * np.nan], 1).flatten(), color=look["color"])
    if len(series.seeds):
        axes.plot([rank + 0.25] * len(series.seeds), series.seeds, ".", color="grey", markersize=2)


def _scale(axes: Axes, chart: Chart, own: list[Series], count: int, narrow: bool) -> None:
    axes.yaxis.set_major_locator(MaxNLocator(5, min_n_ticks=3, steps=[1, 2, 5, 10]))
    if chart.kind == "methods":
        axes.set(xticks=[], xlim=(-0.6, count - 0.4))
    elif chart.kind == "places":
        slanted: dict[str, Any] = (
            {"rotation": 35, "ha": "right", "rotation_mode": "anchor"} if narrow else {}
        )
        axes.set_xticks(range(len(places := _places(own))), places, **slanted)
    elif chart.kind == "bits":
        most = max(10, *(3 * series.x[0] for series in own))
        axes.set_xscale("symlog", linthresh=1)
        axes.set_xlim(-0.5, most)
        axes.xaxis.set_major_locator(locator := SymmetricalLogLocator(linthresh=1, base=10))
        locator.set_params(numticks=4 if narrow else 8)
        axes.minorticks_off()
    else:
        axes.xaxis.set_major_locator(MaxNLocator(3 if narrow else 5, steps=[1, 2, 5, 10]))
    if chart.kind == "bits" or chart.across == "frames":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
