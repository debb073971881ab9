"""One run's findings as figures of a column's width."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from commrl.pipelines import plotting
from commrl.pipelines.messages.measuring import Findings
from commrl.pipelines.report.analysis import WAYS

MAX_LINES = 8


def figures(findings: Findings) -> Iterator[tuple[str, Figure]]:
    """Draw and save them under `plotting.STYLE`."""
    found = findings.figures
    painters = {"returns": _returns, "senders": _senders}
    if findings.picture:
        painters |= {"when": _when, "whom": _whom} | (
            {"probes": _probes} if found["probes"] else {}
        )
    for name, paint in painters.items():
        paint((figure := _column()).add_subplot(), found)
        yield name, figure
    if findings.picture:
        points, labels, title = findings.picture
        axes = (figure := _column()).add_subplot(
            xlabel="first component", ylabel="second component"
        )
        for index, label in enumerate(labels.unique().tolist()):
            look: dict[str, Any] = plotting.look(index) | {
                "linestyle": "",
                "markersize": 2.5,
                "alpha": 0.6,
            }
            axes.plot(*points[labels == label].T.numpy(), **look, label=f"{label:g}")
        if len(axes.lines) <= plotting.MAX_LOOKS:
            figure.legend(
                loc="outside right upper",
                title=plotting.wrapped(title, 12),
                ncols=1 + len(axes.lines) // 11,
            )
        yield "messages", figure


def _column() -> Figure:
    return Figure(figsize=(plotting.COLUMN_INCHES, 2.2), layout="constrained")


def _bars(axes: Axes, places: list[Any], rows: list[tuple[float, Any]]) -> None:
    values, ends = np.array([x for x, _ in rows]), np.array([ends or [x, x] for x, ends in rows])
    axes.errorbar(places, values, np.abs(ends.T - values), fmt="o", color="black", capsize=2)
    axes.margins(x=0.15)


def _returns(axes: Axes, found: dict[str, Any]) -> None:
    ways = [way for way in WAYS if found.get(way) is not None]
    _bars(
        axes,
        [way.replace("_", "-") for way in ways],
        [(found[way], found[f"{way}_interval"]) for way in ways],
    )
    axes.set(xlabel="messages", ylabel="return")


def _senders(axes: Axes, found: dict[str, Any]) -> None:
    rows = [(x["return_change"], x["return_change_interval"]) for x in found["muted_sender"]]
    axes.axhline(0, color="grey", linewidth=0.6)
    _bars(axes, list(range(len(rows))), rows)
    axes.set(xlabel="muted sender", ylabel="change in return")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def _probes(axes: Axes, found: dict[str, Any]) -> None:
    for index, (name, probe) in enumerate(list(found["probes"].items())[:MAX_LINES]):
        scores = np.array(probe["by_step"], float)
        label = plotting.wrapped(f"{name} ({probe['measure']})", 20)
        axes.plot(scores, **plotting.look(index), markevery=len(scores) // 8 + 1, label=label)
    axes.set(xlabel="step", ylabel="held-out score", ylim=(-0.05, 1.05))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.figure.legend(loc="outside lower center", ncols=2)


def _when(axes: Axes, found: dict[str, Any]) -> None:
    _shares(axes, np.array(found["send_rate_by_step"], float).T, ("step", "sender"), "send rate")


def _whom(axes: Axes, found: dict[str, Any]) -> None:
    _shares(
        axes, np.array(found["attention"], float), ("sender", "receiver"), "mean share of attention"
    )


def _shares(axes: Axes, values: np.ndarray, names: tuple[str, str], meaning: str) -> None:
    image = axes.imshow(values, vmin=0, aspect="auto", cmap="cividis", interpolation="none")
    axes.set(xlabel=names[0], ylabel=names[1])
    axes.grid(False)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True))
    axes.figure.colorbar(image, label=meaning)
