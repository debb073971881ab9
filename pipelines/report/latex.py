"""Tables and a paper's skeleton in LaTeX. Users' names stay text."""

from collections.abc import Mapping, Sequence

from commrl.pipelines.report.figures import Chart
from commrl.pipelines.report.tables import Bold, Section, Table

WIDEST_COLUMN = 3.5  # inches; a wider figure spans both columns
LETTERS_IN_A_COLUMN = 52
_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
        # After a line break, these would be read as its options.
        "[": "{[}",
        "*": "{*}",
    }
)
_HEAD = r"""\documentclass[twocolumn]{article}
\usepackage[margin=0.85in]{geometry}
\usepackage{graphicx}
\setlength{\columnsep}{0.3in}\setlength{\tabcolsep}{4pt}
\extrafloats{100}
\renewcommand{\topfraction}{1}\renewcommand{\dbltopfraction}{1}\renewcommand{\textfraction}{0}
\setcounter{topnumber}{4}\setcounter{dbltopnumber}{4}\setcounter{totalnumber}{6}
% Shrinks what would not fit.
\newsavebox{\fitted}
\newcommand{\fit}[1]{\sbox{\fitted}{\small#1}%
  \ifdim\wd\fitted>\linewidth\resizebox{\linewidth}{!}{\usebox{\fitted}}\else\usebox{\fitted}\fi}
\begin{document}"""


def tabular(table: Table) -> str:
    """The table as a `tabular` environment, which needs no package."""

    def cell(text: str) -> str:
        escaped = text.translate(_ESCAPES)
        if _is_figure(text):
            escaped = escaped.replace("-", "$-$")
        return rf"\textbf{{\boldmath {escaped}}}" if isinstance(text, Bold) else escaped

    heading, *rows = (" & ".join(map(cell, row)) + r" \\" for row in table)
    columns = "".join(
        "r" if any(map(_is_figure, cells)) else "l" for _, *cells in zip(*table, strict=True)
    )
    lines = [rf"\begin{{tabular}}{{{columns}}}", r"\hline", heading, r"\hline", *rows, r"\hline"]
    return "\n".join([*lines, "\\end{tabular}\n"])


def _is_figure(text: str) -> bool:
    return any(map(str.isdigit, text)) and set(text.replace(" to ", "")) <= set("0123456789.,-±() ")


def paper(
    sections: Mapping[str, Section], charts: Sequence[Chart], width: float, notes: Sequence[str]
) -> str:
    """A two-column article of every table and figure, each with its caption and label."""

    def floating(kind: str, wide: bool, *lines: str) -> str:
        kind = f"{kind}*" if wide else kind
        return "\n".join([rf"\begin{{{kind}}}[tp]\centering", *lines, rf"\end{{{kind}}}"])

    def caption(name: str, title: str, text: str) -> str:
        return rf"\caption{{{f'{title}. {text}'.translate(_ESCAPES)}}}\label{{{name}}}"

    parts = [
        _HEAD,
        r"\section*{Results}\suppressfloats[t]",
        *(f"{note.translate(_ESCAPES)}\n" for note in notes),
    ]
    for name, (title, text, table) in sections.items():
        letters = sum(2 + max(map(len, column)) for column in zip(*table, strict=True))
        body = rf"\smallskip\fit{{\input{{report-{name}.tex}}}}"
        parts.append(
            floating(
                "table", letters > LETTERS_IN_A_COLUMN, caption(f"tab:{name}", title, text), body
            )
        )
    for chart in charts:
        body = rf"\fit{{\includegraphics{{report-{chart.name}.pdf}}}}"
        parts.append(
            floating(
                "figure",
                width > WIDEST_COLUMN,
                body,
                caption(f"fig:{chart.name}", chart.title, chart.caption),
            )
        )
    return "\n".join([*parts, "\\end{document}\n"])
