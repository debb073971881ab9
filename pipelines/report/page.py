"""The report as one page, with no script and nothing to fetch."""

from base64 import b64encode
from collections.abc import Sequence
from html import escape

from commrl.pipelines.report import tables
from commrl.pipelines.report.analysis import Analysis
from commrl.pipelines.report.figures import Chart

HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2128; background: #fff;
  max-width: 80rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word; }
h2 { margin: 2rem 0 0; font-size: 1.15rem; }
p { margin: .2rem 0 .6rem; color: #555e68; }
.scroll { overflow-x: auto; }
table { border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums; }
th, td { padding: .3rem .7rem; text-align: left; white-space: nowrap; }
th { border-bottom: 2px solid #1c2128; }
td { border-bottom: 1px solid #dde1e6; }
ul { background: #fff8e1; border-left: 4px solid #e0a800; padding: .6rem 1rem .6rem 2rem; }
img { max-width: 100%; height: auto; }
</style>"""
_SCORES = (
    "Means over seeds of each run's last evaluation, with 95% Student's t intervals. Differences "
    "are paired by seed where runs met the same episodes, and are not corrected for multiple "
    "comparisons."
)
_OVERALL = (
    "Returns are scaled from 0 for each task's worst run to 1 for its best. The 95% interval is "
    "Student's t on a bootstrap over seeds within each task."
)
_PIXELS_PER_INCH = 96


def page(title: str, analysis: Analysis, pictures: Sequence[tuple[Chart, bytes]]) -> str:
    parts = [HEAD, f"<title>{escape(title)}</title>", f"<h1>{escape(title)}</h1>"]
    for heading, lines in {
        "Read this first": analysis.notes,
        "Failed or left out": analysis.missing,
    }.items():
        if lines:
            items = "".join(f"<li>{escape(line)}</li>" for line in lines)
            parts.append(f"<h2>{heading}</h2><ul>{items}</ul>")
    parts.append(_section("Scores", _SCORES, _table(tables.final_scores(analysis))))
    if analysis.overall:
        parts.append(_section("Overall", _OVERALL, _table(tables.overall_scores(analysis))))
    for chart, png in pictures:
        width = round(chart.figure.get_figwidth() * _PIXELS_PER_INCH)
        source = f"data:image/png;base64,{b64encode(png).decode()}"
        image = f'<img alt="{escape(chart.title)}" width="{width}" src="{source}">'
        parts.append(_section(chart.title, f"{chart.caption} Intervals are 95%.", image))
    return "\n".join([*parts, "</html>\n"])


def _section(heading: str, caption: str, body: str) -> str:
    return f"<h2>{escape(heading)}</h2><p>{escape(caption)}</p>{body}"


def _table(table: tables.Table) -> str:
    rows = (
        "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row)
        for tag, row in zip(["th", *["td"] * (len(table) - 1)], table, strict=True)
    )
    return f'<div class="scroll"><table>{"".join(f"<tr>{row}</tr>" for row in rows)}</table></div>'
