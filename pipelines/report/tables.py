"""The tables, to read and as spreadsheets. Users' names stay text in each."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from commrl.pipelines.files import as_csv
from commrl.pipelines.report.analysis import MESSAGE_FIGURES, Analysis
from commrl.pipelines.report.figures import Chart
from commrl.pipelines.run.metrics import HEADLINE, judged_return
from commrl.pipelines.statistics import Estimate, mean_interval

Table = list[list[str]]  # the headings, then the rows
_ENDS = ("", "_low", "_high")


class Bold(str):
    """A cell that is shown in bold."""


class Section(NamedTuple):
    title: str
    caption: str
    table: Table


def sections(analysis: Analysis) -> dict[str, Section]:
    """By the name of its files, each table that has rows."""
    corrected = "after Holm's correction" if analysis.corrected else "with no correction"
    found = {
        "table": Section(
            f"Final {analysis.measures}",
            "Means over seeds, ± half of the 95% t interval. Bold is the best on a task, and any "
            f"that a t-test at the 5% level, {corrected}, does not show to be worse.",
            tasks_by_methods(analysis),
        ),
        "chosen": Section(
            "Chosen settings",
            "Each was best on seeds that are left out of all results.",
            [
                ["task", "method", "setting", "tried"],
                *([*row[:3], str(row[3])] for row in analysis.choices),
            ],
        ),
        "scores": Section(
            "Scores",
            "Means over seeds of each run's last evaluation, with 95% t intervals. Differences are "
            f"paired by seed where runs met the same episodes. Verdicts are at the 5% level, "
            f"{corrected} for all in this table.",
            final_scores(analysis),
        ),
        "overall": Section(
            "Across tasks",
            "Scores are scaled from 0 for each task's worst run to 1 for its best. The 95% "
            "intervals are from a bootstrap over seeds within each task. With few seeds, those of "
            "the probability are too narrow.",
            overall_scores(analysis),
        ),
        "analysis": Section(
            "What the messages do",
            "Returns with messages intact, muted, and shuffled between episodes, and of teams "
            "mixed from two seeds; then causal influence and speaker consistency in bits, less "
            "their controls. Means over seeds, ± half of the 95% t interval.",
            message_scores(analysis),
        ),
    }
    return {name: section for name, section in found.items() if len(section.table) > 1}


def interval(estimate: Estimate | None) -> str:
    if estimate is None:
        return ""
    value, low, high = (_fixed(x, 3) for x in estimate)
    return value if math.isnan(estimate.low) else f"{value} ({low} to {high})"


def _fixed(value: float, digits: int) -> str:
    return f"{round(value, digits) + 0.0:.{digits}f}"  # adding zero turns -0.0 into 0.0


def _plus_minus(estimates: Sequence[Estimate | None]) -> list[str]:
    """Format as mean ± half-width, with the decimals that give the largest mean three digits."""
    largest = max((abs(x.value) for x in estimates if x), default=0)
    digits = min(3, max(0, 2 - math.floor(math.log10(largest or 1))))

    def cell(x: Estimate) -> str:
        half = "" if math.isnan(x.low) else f" ± {_fixed(x.high - x.value, digits)}"
        return _fixed(x.value, digits) + half

    return [cell(x) if x else "" for x in estimates]


def tasks_by_methods(analysis: Analysis) -> Table:
    """A row for each task and a column for each method, transposed if that is narrower."""
    table = [["", *analysis.labels]]
    for arena, rows in analysis.by_arena().items():
        cells = zip(rows, _plus_minus([row.score for row in rows]), strict=True)
        by_label = {row.label: Bold(cell) if row.among_best else cell for row, cell in cells}
        table.append([arena, *(by_label.get(label, "") for label in analysis.labels)])
    turned = [list(column) for column in zip(*table, strict=True)]
    return min(
        table, turned, key=lambda rows: sum(2 + max(map(len, x)) for x in zip(*rows, strict=True))
    )


def final_scores(analysis: Analysis) -> Table:
    headings = ["task", "method", "seeds", analysis.measures, "success", "send rate", "bits/step"]
    if analysis.baseline:
        headings += [f"minus {analysis.baseline}", "verdict"]
    table = [headings]
    for row in analysis.rows:
        mean = {name: estimate.value for name, estimate in row.scores.items()}
        cells = [row.arena, row.label, str(len(row.seeds)), interval(row.score)]
        cells += [f"{mean['success']:.3f}".replace("nan", ""), f"{mean['send_rate']:.3f}"]
        cells += [f"{mean['bits_per_step']:,.1f}", interval(row.difference), row.verdict]
        table.append(cells[: len(table[0])])
    return table


def overall_scores(analysis: Analysis) -> Table:
    table = [["method", "interquartile mean"]]
    if analysis.improvement:
        table[0].append(f"P(beats {analysis.baseline})")
    for label, score in analysis.overall.items():
        table.append(
            [label, interval(score), interval(analysis.improvement.get(label))][: len(table[0])]
        )
    return table


def message_scores(analysis: Analysis) -> Table:
    table = [["task", "method", *(name.replace("_", "-") for name in MESSAGE_FIGURES)]]
    for row in (row for row in analysis.rows if row.messages):
        means = [
            mean_interval(row.messages[x]) if x in row.messages else None for x in MESSAGE_FIGURES
        ]
        table.append([row.arena, row.label, *_plus_minus(means[:-2]), *_plus_minus(means[-2:])])
    return table


def spreadsheets(analysis: Analysis) -> dict[str, str]:
    """CSV files by name: a row for each method and task, each run, each stress and each method."""
    figures = [f"{name}{end}" for name in (*HEADLINE, "difference") for end in _ENDS]
    chosen = ["metric", *(f"score{end}" for end in _ENDS), "p", "among_best"]
    scores: list[list[Any]] = [["task", "method", "seeds", *figures, "verdict", *chosen]]
    runs: list[list[Any]] = [
        ["task", "method", "seed", "learner", "returns", *analysis.rows[0].first.scores, "score"]
    ]
    stress: list[list[Any]] = [["task", "method", "seed", "stress", "return", "success"]]
    for row in analysis.rows:
        estimates = [*row.scores.values(), row.difference or [math.nan] * 3]
        numbers = [float(x) for estimate in estimates for x in estimate]
        judged = [row.metric.name, *map(float, row.score), row.p, int(row.among_best)]
        scores.append([row.arena, row.label, len(row.seeds), *numbers, row.verdict, *judged])
        for (seed, run), value in zip(row.seeds.items(), row.values.tolist(), strict=True):
            kind = [run.settings["learner"], run.return_type]
            runs.append([row.arena, row.label, seed, *kind, *run.scores.values(), value])
            for name, met in run.stress.items():
                stress.append(
                    [row.arena, row.label, seed, name, judged_return(met), met["success"]]
                )
    overall: list[list[Any]] = [
        ["method", *(x + end for x in ("interquartile_mean", "improvement") for end in _ENDS)]
    ]
    for label, score in analysis.overall.items():
        overall.append(
            [label, *map(float, [*score, *analysis.improvement.get(label, [math.nan] * 3)])]
        )
    found = {"scores": scores, "runs": runs, "stress": stress, "overall": overall}
    return {f"{name}.csv": as_csv(rows) for name, rows in found.items()}


def data_of(chart: Chart) -> str:
    """Every point and interval that it draws, as a CSV file."""
    rows: list[Sequence[Any]] = [
        ["task", "method", "measure", chart.across.replace("method", "x"), "value", "low", "high"]
    ]
    for series in chart.series:
        points = zip(series.x, *(np.atleast_1d(x).tolist() for x in series.y), strict=True)
        rows += [[series.panel, series.label, series.measure, *point] for point in points]
    return as_csv(rows)
