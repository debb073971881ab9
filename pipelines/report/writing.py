"""Writing a folder's report: `commrl report`, as a function."""

import io
from pathlib import Path

import matplotlib as mpl

from commrl.pipelines.files import replacing
from commrl.pipelines.report import figures, tables
from commrl.pipelines.report.analysis import Analysis, analyse
from commrl.pipelines.report.page import page
from commrl.pipelines.report.results import read_results

PAGE = "report.html"


def report(folder: str | Path, *, baseline: str | None = None) -> Analysis:
    """Write `report.html`, with tables and figures beside it, for a study or any folder of runs."""
    path = Path(folder).resolve()
    results = read_results(path)
    analysis = analyse(results, baseline)
    if len(results.groups) > figures.MAX_TASKS or len(results.labels) > figures.MAX_METHODS:
        analysis.notes.append(
            f"Figures show the first {figures.MAX_TASKS} tasks and {figures.MAX_METHODS} methods. "
            "The tables have all."
        )
    # The mark tells a spreadsheet that the file is UTF-8.
    files = {name: text.encode("utf-8-sig") for name, text in tables.spreadsheets(analysis).items()}
    files["scores.tex"] = tables.latex(tables.final_scores(analysis)).encode()
    files["overall.tex"] = tables.latex(tables.overall_scores(analysis)).encode()
    pictures = []
    with mpl.rc_context(figures.STYLE):
        for chart in figures.charts(analysis):
            for kind in ("pdf", "png"):
                chart.figure.savefig(image := io.BytesIO(), format=kind, dpi=130)
                files[f"{chart.name}.{kind}"] = image.getvalue()
            pictures.append((chart, image.getvalue()))
    files = {f"report-{name}": content for name, content in files.items()}
    files[PAGE] = page(path.name, analysis, pictures).encode(errors="replace")
    for name, content in files.items():
        with replacing(path / name) as file:
            file.write(content)
    return analysis
