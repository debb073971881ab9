"""Writing a folder's report: `commrl report`, as a function."""

import hashlib
import io
import re
from pathlib import Path

import matplotlib as mpl

from commrl.core.errors import InputError
from commrl.pipelines.files import as_json, read_json, write_together
from commrl.pipelines.report import figures, tables
from commrl.pipelines.report.analysis import Analysis, analyse
from commrl.pipelines.report.page import HEAD, page
from commrl.pipelines.report.results import read_results

PAGE = "report.html"
RECORD = ".report.json"
_OURS = re.compile(
    r"report\.html|report-(scores|runs|stress|overall)\.(csv|tex)"
    r"|report-(curves|final|difference|bits|stress-.+|synchrony|true-reports|overall)\.(pdf|png)"
)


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
    _replace_ours(path, files)
    return analysis


def _replace_ours(folder: Path, files: dict[str, bytes]) -> None:
    """Write the report, and remove what is left of the last. A user's own file stays as it is."""
    ours = _earlier_files(folder)
    if theirs := [name for name in files if (folder / name).exists() and name not in ours]:
        raise InputError(
            f"{folder / theirs[-1]} was not written by commrl, or has been edited. Move it, and "
            "run this again; nothing has been changed."
        )
    # The record goes first and knows old and new alike, so a report cut short can be made again.
    record = {name: [ours[name]] for name in ours}
    for name, content in files.items():
        record[name] = [*record.get(name, []), _digest(content)]
    write_together({folder / RECORD: as_json(record)} | {folder / k: v for k, v in files.items()})
    for name in ours.keys() - files.keys():
        (folder / name).unlink()


def _earlier_files(folder: Path) -> dict[str, str]:
    """The digest of each file that an earlier report wrote, and that has not changed since."""
    names = [path for path in folder.glob("report*") if path.is_file()]
    found = {path.name: _digest(path.read_bytes()) for path in names if _OURS.fullmatch(path.name)}
    if record := read_json(folder / RECORD):
        return {name: digest for name, digest in found.items() if digest in record.get(name, ())}
    # Format 1 kept no record, and is known by its page.
    return found if PAGE in found and (folder / PAGE).read_bytes().startswith(HEAD.encode()) else {}


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
