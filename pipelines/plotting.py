"""The look of every figure: a paper's column wide, and readable without colour."""

import io
import textwrap
from typing import Any

from matplotlib.figure import Figure

COLUMN_INCHES = 3.25
DPI = 200
STYLE: Any = {
    "text.parse_math": False,  # a name with dollar signs is not a formula
    "pdf.fonttype": 42,
    "font.size": 7,
    "axes.titlesize": 7,
    "axes.linewidth": 0.6,
    "axes.grid": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titley": 1.0,
    "grid.alpha": 0.25,
    "legend.frameon": False,
    "legend.handlelength": 3,
    "legend.columnspacing": 1,
    "lines.linewidth": 1,
    "lines.markersize": 3.5,
}
# Okabe and Ito's colours, which the colour-blind can tell apart, without their yellow.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#000000", "#cc79a7", "#e69f00", "#56b4e9")
_DASHES = ("-", "--", "-.", ":")
_MARKERS = "os^vDPX*<>"
MAX_LOOKS = 20  # that differ in marker or dashes


def look(index: int) -> dict[str, Any]:
    """The colour, dashes and marker of the series with this `index`."""
    return {
        "color": _COLOURS[index % len(_COLOURS)],
        "linestyle": _DASHES[index % len(_DASHES)],
        "marker": _MARKERS[index % len(_MARKERS)],
    }


def wrapped(name: str, width: int) -> str:
    return textwrap.fill(name, width, max_lines=3, placeholder="…")


def saved(figure: Figure) -> dict[str, bytes]:
    """The figure's PNG and PDF files, by extension."""
    files = {}
    for kind, metadata in {"png": None, "pdf": {"CreationDate": None}}.items():
        figure.savefig(image := io.BytesIO(), format=kind, dpi=DPI, metadata=metadata)
        figure.set_layout_engine("none")  # fitting it again would draw it twice more
        files[kind] = image.getvalue()
    return files
