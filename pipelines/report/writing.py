"""Writing a folder's report: `commrl report`, as a function."""

import re
from pathlib import Path
from typing import Any

import matplotlib as mpl

from commrl.pipelines import plotting
from commrl.pipelines.files import Outputs
from commrl.pipelines.report import figures, latex, tables
from commrl.pipelines.report.analysis import Analysis, analyse
from commrl.pipelines.report.drawing import draw
from commrl.pipelines.report.options import read_options
from commrl.pipelines.report.page import OPENING, page
from commrl.pipelines.report.results import read_results

PAGE = "report.html"
_FORMAT_1 = re.compile(
    r"report\.html|report-(scores|runs|stress|overall)\.(csv|tex)"
    r"|report-(curves|final|difference|bits|stress-.+|synchrony|true-reports|overall)\.(pdf|png)"
)


def report(folder: str | Path, **options: Any) -> Analysis:
    """Write `report.html`, with tables and figures beside it: `commrl report`.

    Args:
        folder: A study, or any folder of runs. The report is written into it.
        **options: Fields of `ReportOptions`, such as `baseline` or `metric`. They override the
            study's `[report]` table.

    Returns:
        The comparison that the report shows, with a row for each method on each task.
    """
    path = Path(folder).resolve()
    results = read_results(path)
    chosen = read_options(results.options, options)
    analysis = analyse(results, chosen)
    if len(analysis.by_arena()) > figures.MAX_TASKS or len(analysis.labels) > figures.MAX_METHODS:
        analysis.notes.append(
            f"Figures show the first {figures.MAX_TASKS} tasks and {figures.MAX_METHODS} methods. "
            "The tables have all."
        )
    sections, charts = tables.sections(analysis), figures.charts(analysis)
    sheets = tables.spreadsheets(analysis) | {
        f"{x.name}-data.csv": tables.data_of(x) for x in charts
    }
    # The byte-order mark tells a spreadsheet that the file is UTF-8.
    files = {name: text.encode("utf-8-sig") for name, text in sheets.items()}
    files |= {f"{name}.tex": latex.tabular(x.table).encode() for name, x in sections.items()}
    files["paper.tex"] = latex.paper(sections, charts, chosen.width, analysis.notes).encode()
    with mpl.rc_context(plotting.STYLE):
        for chart in charts:
            saved = plotting.saved(draw(chart, analysis.labels, chosen.width))
            files |= {f"{chart.name}.{kind}": content for kind, content in saved.items()}
    pictures = [(chart, files[f"{chart.name}.png"]) for chart in charts]
    files = {f"report-{name}": content for name, content in files.items()}
    files[PAGE] = page(path.name, analysis, sections.values(), pictures, chosen.width).encode(
        errors="replace"
    )
    outputs = Outputs(path, "report")
    outputs.replace(files, () if outputs.record.exists() else _of_format_1(path))
    return analysis


def _of_format_1(folder: Path) -> list[str]:
    """The files of a report of format 1, which kept no record. Its page identifies it."""
    known = (folder / PAGE).is_file() and (folder / PAGE).read_bytes().startswith(OPENING.encode())
    return [path.name for path in folder.iterdir() if known and _FORMAT_1.fullmatch(path.name)]
