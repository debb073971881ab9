"""The tables, and their forms for spreadsheets and LaTeX. Users' names stay text in each."""

import csv
import io
import math
from collections.abc import Iterable, Sequence
from typing import Any

from commrl.pipelines.report.analysis import Analysis
from commrl.pipelines.run.metrics import HEADLINE, judged_return
from commrl.pipelines.statistics import Estimate

Table = list[list[str]]  # the headings, then the rows

_LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # After a line break, these would be read as its options.
    "[": "{[}",
    "*": "{*}",
}


def interval(estimate: Estimate | None) -> str:
    if estimate is None:
        return ""
    value, low, high = (f"{x:.3f}" for x in estimate)
    return value if math.isnan(estimate.low) else f"{value} ({low} to {high})"


def final_scores(analysis: Analysis) -> Table:
    headings = ["task", "method", "seeds", "return", "success", "send rate", "bits/step"]
    table = [headings + [f"minus {analysis.baseline}", "verdict"] * bool(analysis.baseline)]
    for row in analysis.rows:
        mean = {name: estimate.value for name, estimate in row.scores.items()}
        cells = [row.arena, row.label, str(len(row.seeds)), interval(row.scores["return"])]
        cells += [f"{mean['success']:.3f}".replace("nan", ""), f"{mean['send_rate']:.3f}"]
        cells += [f"{mean['bits_per_step']:,.1f}", interval(row.difference), row.verdict]
        table.append(cells[: len(table[0])])
    return table


def overall_scores(analysis: Analysis) -> Table:
    rows = [[label, interval(score)] for label, score in analysis.overall.items()]
    return [["method", "interquartile mean of normalised return"], *rows]


def spreadsheets(analysis: Analysis) -> dict[str, str]:
    """CSV files by name: a row for each method and task, each run, each stress and each method."""
    ends = ("", "_low", "_high")
    figures = [f"{name}{end}" for name in (*HEADLINE, "difference") for end in ends]
    scores: list[list[Any]] = [["task", "method", "seeds", *figures, "verdict"]]
    runs: list[list[Any]] = [
        ["task", "method", "seed", "learner", "returns", *analysis.rows[0].first.scores]
    ]
    stress: list[list[Any]] = [["task", "method", "seed", "stress", "return", "success"]]
    for row in analysis.rows:
        estimates = [*row.scores.values(), row.difference or [math.nan] * 3]
        numbers = [float(x) for estimate in estimates for x in estimate]
        scores.append([row.arena, row.label, len(row.seeds), *numbers, row.verdict])
        for seed, run in row.seeds.items():
            kind = [run.settings["learner"], run.return_type]
            runs.append([row.arena, row.label, seed, *kind, *run.scores.values()])
            for name, met in run.stress.items():
                stress.append(
                    [row.arena, row.label, seed, name, judged_return(met), met["success"]]
                )
    overall = [[label, *map(float, score)] for label, score in analysis.overall.items()]
    return {
        "scores.csv": _csv(scores),
        "runs.csv": _csv(runs),
        "stress.csv": _csv(stress),
        "overall.csv": _csv([["method", *(f"interquartile_mean{end}" for end in ends)], *overall]),
    }


def latex(table: Table) -> str:
    """A `tabular` that needs no package."""
    escapes = str.maketrans(_LATEX)
    heading, *rows = (" & ".join(c.translate(escapes) for c in row) + r" \\" for row in table)
    columns = "".join("l" if name in ("task", "method", "verdict") else "r" for name in table[0])
    lines = [rf"\begin{{tabular}}{{{columns}}}", r"\hline", heading, r"\hline", *rows, r"\hline"]
    return "\n".join([*lines, "\\end{tabular}\n"])


def _csv(rows: Iterable[Sequence[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(map(_cell, row) for row in rows)
    return text.getvalue()


def _cell(value: Any) -> Any:
    if isinstance(value, str):  # a spreadsheet would run these as formulas
        return f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) else value
    return "" if value is None or math.isnan(value) else value
