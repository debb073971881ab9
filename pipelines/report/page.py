"""The report as one page, with no script and nothing to fetch."""

from base64 import b64encode
from collections.abc import Iterable, Sequence
from html import escape

from commrl.pipelines.report import tables
from commrl.pipelines.report.analysis import Analysis
from commrl.pipelines.report.figures import Chart

OPENING = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
"""
_STYLE = """<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2128; background: #fff;
  max-width: 80rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word; }
h2 { margin: 2rem 0 0; font-size: 1.15rem; }
p { margin: .2rem 0 .6rem; color: #555e68; }
.scroll { overflow-x: auto; }
table { border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums; }
th, td { padding: .3rem .7rem; text-align: left; white-space: nowrap; }
th { border-bottom: 2px solid #1c2128; white-space: normal; vertical-align: bottom; }
td { border-bottom: 1px solid #dde1e6; }
ul { background: #fff8e1; border-left: 4px solid #e0a800; padding: .6rem 1rem .6rem 2rem; }
img { max-width: 100%; height: auto; }
.figures { display: flex; flex-wrap: wrap; gap: 0 3rem; }
figure { margin: 0; max-width: 100%; }
</style>"""
_PIXELS_PER_INCH = 170  # print sizes are too small for a screen


def page(
    title: str,
    analysis: Analysis,
    sections: Iterable[tables.Section],
    pictures: Sequence[tuple[Chart, bytes]],
    inches: float,
) -> str:
    parts = [OPENING + _STYLE, f"<title>{escape(title)}</title>", f"<h1>{escape(title)}</h1>"]
    for heading, lines in {
        "Read this first": analysis.notes,
        "Failed or left out": analysis.missing,
    }.items():
        if lines:
            items = "".join(f"<li>{escape(line)}</li>" for line in lines)
            parts.append(f"<h2>{heading}</h2><ul>{items}</ul>")
    parts += [_section(heading, caption, _table(table)) for heading, caption, table in sections]
    parts.append('<div class="figures">')
    width = round(inches * _PIXELS_PER_INCH)
    for chart, png in pictures:
        source = f"data:image/png;base64,{b64encode(png).decode()}"
        image = f'<img alt="{escape(chart.title)}" width="{width}" src="{source}">'
        figure = _section(chart.title, chart.caption, image)
        parts.append(f'<figure style="width: {width}px">{figure}</figure>')
    return "\n".join([*parts, "</div></html>\n"])


def _section(heading: str, caption: str, body: str) -> str:
    return f"<h2>{escape(heading)}</h2><p>{escape(caption)}</p>{body}"


def _table(table: tables.Table) -> str:
    rows = (
        "".join(f"<{tag}>{_text(cell)}</{tag}>" for cell in row)
        for tag, row in zip(["th", *["td"] * (len(table) - 1)], table, strict=True)
    )
    return f'<div class="scroll"><table>{"".join(f"<tr>{row}</tr>" for row in rows)}</table></div>'


def _text(cell: str) -> str:
    return f"<strong>{escape(cell)}</strong>" if isinstance(cell, tables.Bold) else escape(cell)
