"""A table of strings, rendered as Markdown, LaTeX or HTML. Cells are escaped, so that users' text stays text."""

import csv
import html
import io
import re
import textwrap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

GREEK = "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau phi chi psi omega"
LATEX_SYMBOLS = {
    **dict(zip("αβγδεζηθικλμνξπρστφχψω", GREEK.split(), strict=True)),
    **{"Δ": "Delta", "Σ": "Sigma", "∇": "nabla", "±": "pm", "×": "times", "≤": "leq", "≥": "geq", "∞": "infty"},
    "†": "dagger",
}
LATEX_ESCAPES = {
    **{character: "\\" + character for character in "&%$#_{}"},
    **{character: f"$\\{name}$" for character, name in LATEX_SYMBOLS.items()},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}", "−": "$-$"},
}
LATEX_HEADING_WIDTH = 12  # characters; longer headings are wrapped
LATEX_HORIZONTAL_RULE = r"\hline\noalign{\smallskip}"
LATEX_TEMPLATE = r"""\begin{table}[htbp]
\centering\footnotesize\setlength{\tabcolsep}{4pt}
\caption{%(caption)s}\smallskip
\sbox0{\begin{tabular}{%(columns)s}
%(rows)s
\end{tabular}}
%% With the graphicx package, a table that is wider than the text shrinks to fit.
\ifdefined\resizebox\ifdim\wd0>\linewidth\sbox0{\resizebox{\linewidth}{!}{\usebox0}}\fi\fi
\makebox[\linewidth]{\usebox0}
\end{table}"""
FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


@dataclass(frozen=True)
class Table:
    """A titled table whose cells are already formatted."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    label_column_count: int = 1
    """The number of leading columns that hold names, which are left-aligned."""
    bold_cells: frozenset[tuple[int, int]] = frozenset()
    """(row, column) indices."""
    has_total_row: bool = False
    """Whether the last row aggregates the others."""
    footer_rows: Sequence[Sequence[str]] = ()
    """Rows of other quantities, below `rows`."""
    notes: Sequence[str] = ()
    """Sentences that every format prints with the table."""

    @property
    def alignments(self) -> list[Literal["left", "right"]]:
        return ["left" if column < self.label_column_count else "right" for column in range(len(self.header))]

    def to_markdown(self) -> str:
        """Return the table in GitHub-flavored Markdown, under a heading."""
        separator = "|".join(":--" if alignment == "left" else "--:" for alignment in self.alignments)
        header = " | ".join(map(escape_markdown, self.header))
        rows = (f"| {' | '.join(row)} |" for row in self._format_cells(escape_markdown, "**{}**"))
        notes = [f"\n{escape_markdown(' '.join(self.notes))}"] if self.notes else []
        return "\n".join([f"### {escape_markdown(self.title)}\n", f"| {header} |", f"|{separator}|", *rows, *notes])

    def to_latex(self) -> str:
        """Return a LaTeX `table` environment that needs no package."""
        cells = [map(_format_latex_heading, self.header), *self._format_cells(_escape_latex, r"\textbf{{{}}}")]
        header, *rows = (" & ".join(row) + r" \\" for row in cells)
        if self.footer_rows:
            rows.insert(len(self.rows), LATEX_HORIZONTAL_RULE)
        if self.has_total_row:
            rows.insert(len(self.rows) - 1, LATEX_HORIZONTAL_RULE)
        return LATEX_TEMPLATE % {
            "caption": _escape_latex(" ".join([f"{self.title}.", *self.notes])),
            "columns": "".join(alignment[0] for alignment in self.alignments),
            "rows": "\n".join([LATEX_HORIZONTAL_RULE, header, LATEX_HORIZONTAL_RULE, *rows, r"\hline"]),
        }

    def to_html(self) -> str:
        """Return an HTML `figure` element."""

        def format_row(tag: str, cells: Iterable[str]) -> str:
            pairs = zip(self.alignments, cells, strict=True)
            return "<tr>" + "".join(f'<{tag} class="{alignment}">{cell}</{tag}>' for alignment, cell in pairs) + "</tr>"

        body = format_row("th", map(html.escape, self.header))
        body += "".join(format_row("td", cells) for cells in self._format_cells(html.escape, "<strong>{}</strong>"))
        notes = f'<p class="note">{html.escape(" ".join(self.notes))}</p>' if self.notes else ""
        # The title and notes are outside the scrolling element, so that they wrap on a narrow screen.
        title = f"<figcaption>{html.escape(self.title)}</figcaption>"
        return f'<figure class="table">{title}<div class="scroll"><table>{body}</table></div>{notes}</figure>'

    def _format_cells(self, escape: Callable[[str], str], bold_template: str) -> list[list[str]]:
        return [
            [
                bold_template.format(escape(cell)) if (row, column) in self.bold_cells else escape(cell)
                for column, cell in enumerate(cells)
            ]
            for row, cells in enumerate([*self.rows, *self.footer_rows])
        ]


def format_value(value: Any) -> str:
    """Format a setting's value as a study file spells it."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def format_csv(rows: Iterable[Sequence[object]]) -> str:
    """Format `rows` as CSV. A string that a spreadsheet would evaluate as a formula gets a leading apostrophe."""

    def escape_formula(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and cell.startswith(FORMULA_PREFIXES) else cell

    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows(map(escape_formula, row) for row in rows)
    return buffer.getvalue()


def escape_markdown(text: str) -> str:
    """Return `text` on one line, with Markdown and HTML syntax escaped."""
    escaped = re.sub(r"[\\`*_|$~#!]|\](?=[(\[:])", r"\\\g<0>", " ".join(text.splitlines()))
    return html.escape(escaped, quote=False)


def _escape_latex(text: str) -> str:
    return "".join(LATEX_ESCAPES.get(character, character) for character in " ".join(text.splitlines()))


def _format_latex_heading(text: str) -> str:
    lines = [_escape_latex(line) for line in textwrap.wrap(text, LATEX_HEADING_WIDTH, break_long_words=False)]
    return r"\shortstack[r]{" + r"\\".join(lines) + "}" if len(lines) > 1 else "".join(lines)
