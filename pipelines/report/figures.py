"""What the report's figures show: a panel for each task, and a series for each method."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from commrl.pipelines.plotting import MAX_LOOKS
from commrl.pipelines.report.analysis import WAYS, Analysis, Row
from commrl.pipelines.run.metrics import judged_return
from commrl.pipelines.statistics import Estimate, mean_interval, performance_profile
from commrl.pipelines.study.folder import UNSTRESSED

MAX_TASKS, MAX_METHODS = 12, MAX_LOOKS  # in a figure; the tables have all
CURVE_POINTS = 50
CUT = "Intervals are 95%, cut to the range that any run ever reached on that task."

# Lines over frames or shares; a point for each method; or points at bits, or at named places.
Kind = Literal["lines", "methods", "bits", "places"]


@dataclass(frozen=True)
class Series:
    panel: str
    label: str
    measure: str  # on the vertical axis
    x: Sequence[Any]
    y: Estimate
    seeds: Sequence[float] = ()


@dataclass(frozen=True)
class Chart:
    name: str
    title: str
    caption: str
    kind: Kind
    across: str  # on the horizontal axis
    series: list[Series]
    level: float | None = None  # of a line for no effect


# For one row: the measure's name, the places along x, and a value at each for each seed.
Sampled = tuple[str, Sequence[Any], Any]
Sampler = Callable[[Row], Sampled | None]


def charts(analysis: Analysis) -> list[Chart]:
    """Each figure that the runs have data for."""
    labels, arenas = analysis.labels[:MAX_METHODS], list(analysis.by_arena())[:MAX_TASKS]
    rows = [row for row in analysis.rows if row.label in labels and row.arena in arenas]
    found = [*_by_task(rows, analysis.baseline), *_across_tasks(analysis, labels)]
    return [chart for chart in found if chart.series]


def _by_task(rows: list[Row], baseline: str | None) -> Iterator[Chart]:
    def chart(
        name: str, title: str, caption: str, kind: Kind, across: str, sample: Sampler
    ) -> Chart:
        return Chart(name, title, f"{caption} {CUT}", kind, across, list(_series(rows, sample)))

    during = "Means over seeds of the evaluations during training."
    yield chart(
        "curves",
        "Learning curves",
        during,
        "lines",
        "frames",
        lambda row: _curve(row, row.metric.name),
    )
    if all(row.metric.name != "success" for row in rows):
        yield chart(
            "success",
            "Success during training",
            during,
            "lines",
            "frames",
            lambda row: _curve(row, "success"),
        )
    yield chart(
        "final",
        "Final scores",
        "The last evaluation. Each faint dot is a seed.",
        "methods",
        "method",
        lambda row: _final(row, ""),
    )
    differences = [
        Series(row.arena, row.label, f"change in {row.metric.words}", [""], row.difference)
        for row in rows
        if row.difference
    ]
    caption = "Paired by seed, where seeds decide the episodes. Intervals are 95%, each on its own."
    yield Chart(
        "difference", f"Difference from {baseline}", caption, "methods", "method", differences, 0
    )
    caption = "All that the team sends, scores and keys included."
    yield chart(
        "bits",
        "Scores against bits",
        caption,
        "bits",
        "bits per step",
        lambda row: _final(row, row.scores["bits_per_step"].value),
    )
    stressed = (name for row in rows for name in row.first.stress if name != UNSTRESSED)
    for setting in dict.fromkeys(name.partition("=")[0] for name in stressed):
        name = "stress-" + "".join(c if c.isalnum() else "-" for c in setting)
        caption = "The trained team, evaluated under a change that it did not train with."
        yield chart(name, f"Robustness to {setting}", caption, "places", setting, _stress(setting))
    caption = (
        "The trained team, hearing nothing, hearing another episode, or mixed with another seed."
    )
    yield chart("messages", "What the messages do", caption, "places", "messages", _messages)
    caption = "A liar's if there is one, or else the last agent's. All agents' sum to zero."
    yield chart("synchrony", "Synchrony", caption, "lines", "frames", _synchrony)
    yield chart(
        "true-reports",
        "True reports",
        "The share of open gates.",
        "lines",
        "frames",
        lambda row: _curve(row, "true_reports"),
    )


def _series(rows: list[Row], sample: Sampler) -> Iterator[Series]:
    sampled = [(row, found) for row in rows if (found := sample(row))]
    for row, (measure, x, values) in sampled:
        # With few seeds, a t interval reaches far past any score that the task allows.
        reached = [np.ravel(found[2]) for other, found in sampled if other.arena == row.arena]
        runs = [run for other in rows if other.arena == row.arena for run in other.seeds.values()]
        pooled = np.concatenate(
            [*reached, *(run.curves.get(measure.replace(" ", "_"), []) for run in runs)]
        )
        mean = Estimate(*np.clip(mean_interval(values), np.nanmin(pooled), np.nanmax(pooled)))
        yield Series(
            row.arena, row.label, measure, x, mean, np.ravel(values).tolist() if x == [""] else ()
        )


def _curve(row: Row, column: str, measure: str | None = None) -> Sampled | None:
    runs = [run.curves for run in row.seeds.values() if column in run.curves]
    if not runs or np.isnan([run[column][-1] for run in runs]).any():
        return None
    first, last = max(run["frames"][0] for run in runs), min(run["frames"][-1] for run in runs)
    frames = np.unique(np.linspace(min(first, last), last, CURVE_POINTS))
    values = [np.interp(frames, run["frames"], run[column]) for run in runs]
    return measure or column.replace("_", " "), frames.tolist(), values


def _final(row: Row, place: Any) -> Sampled:
    return row.metric.words, [place], row.values[:, None]


def _synchrony(row: Row) -> Sampled | None:
    agents = [name for name in row.first.curves if name.startswith("synchrony/")]
    liar = f"synchrony/{row.first.settings.get('liars.first')}"
    return _curve(row, liar if liar in agents else agents[-1], "synchrony") if agents else None


def _stress(setting: str) -> Sampler:
    def sample(row: Row) -> Sampled | None:
        runs = [run.stress for run in row.seeds.values()]
        names = [name for name in runs[0] if name.partition("=")[0] in (UNSTRESSED, setting)]
        if len(names := [name for name in names if all(name in run for run in runs)]) < 2:
            return None
        met, metric = [[run[name] for name in names] for run in runs], row.metric
        places = [name.partition("=")[2] or "as trained" for name in names]
        known = all(scores.get(metric.name) is not None for run in met for scores in run)
        if known and "return" not in metric.name:
            return metric.words, places, [[scores[metric.name] for scores in run] for run in met]
        whose = "honest return" if setting.startswith("liars.") else "return"
        return whose, places, [list(map(judged_return, run)) for run in met]

    return sample


def _messages(row: Row) -> Sampled | None:
    ways = [way for way in WAYS if way in row.messages]
    places = [way.replace("_", "-") for way in ways]
    return ("return", places, np.transpose([row.messages[way] for way in ways])) if ways else None


def _across_tasks(analysis: Analysis, labels: list[str]) -> Iterator[Chart]:
    scaled = "Scores are scaled from 0 for each task's worst run to 1 for its best."
    shown = {label: analysis.normalised[label] for label in labels if label in analysis.normalised}
    if len(analysis.by_arena()) > 1:
        series = [
            Series(
                "",
                label,
                "interquartile mean",
                [""],
                analysis.overall[label],
            )
            for label in shown
        ]
        yield Chart(
            "overall", "Across tasks", f"{scaled} Intervals are 95%.", "methods", "method", series
        )
    levels = np.linspace(0, 1, CURVE_POINTS + 1)
    series = [
        Series(
            "", label, "share of runs above it", levels.tolist(), performance_profile(tasks, levels)
        )
        for label, tasks in shown.items()
    ]
    caption = f"{scaled} Bands are 95%, from a bootstrap over seeds within each task."
    yield Chart("profiles", "Performance profiles", caption, "lines", "normalised score", series)
    series = [
        Series("", k, "probability", [""], x)
        for k, x in analysis.improvement.items()
        if k in labels
    ]
    caption = "The chance of beating a baseline's run on a random task, with its 95% interval."
    yield Chart(
        "improvement",
        f"Probability of improving on {analysis.baseline}",
        caption,
        "methods",
        "method",
        series,
        0.5,
    )
