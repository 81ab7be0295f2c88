"""A table as LaTeX. It needs the booktabs and graphicx packages."""

import re
import textwrap
from collections.abc import Sequence

from analysis.report.types import Table

LINE_LETTERS = 90  # of a row; a wider table has its longest cells wrapped, and is then scaled to fit
PAGE_LINES = 30  # of rows in one float; a longer table is continued in another
_SYMBOLS = "†‡±×·≤≥≈≠∞→"
_SYMBOL_NAMES = "dagger ddagger pm times cdot leq geq approx neq infty rightarrow"
_GREEK = "αβγδεηθλμρστχΔΣ"
_GREEK_NAMES = "alpha beta gamma delta epsilon eta theta lambda mu rho sigma tau chi Delta Sigma"
_COMMANDS = {
    **{letter: f"$\\{name}$" for letter, name in zip(_SYMBOLS, _SYMBOL_NAMES.split(), strict=True)},
    **{letter: f"$\\{name}$" for letter, name in zip(_GREEK, _GREEK_NAMES.split(), strict=True)},
    **{letter: rf"\textsuperscript{{{digit}}}" for digit, letter in enumerate("⁰¹²³⁴⁵⁶⁷⁸⁹")},
    **{letter: rf"\textsubscript{{{digit}}}" for digit, letter in enumerate("₀₁₂₃₄₅₆₇₈₉")},
    **{letter: f"\\{letter}" for letter in "#$%&_{}"},
    **{letter: f"{{{letter}}}" for letter in "[]*`"},  # or they are read as arguments, or form ligatures
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "−": "$-$",
}


def escape(text: str) -> str:
    text = "".join(_COMMANDS.get(c, c) if c.isprintable() else " " for c in text)
    text = re.sub(r"(?<![^\s}])-(?=\d)", "$-$", text)
    return re.sub("-(?=-)", "-{}", text)


def _cell_width(table: Table) -> int:
    """Return the most letters on a line of a cell at which a row fits, or else the least that reads well."""
    longest = [max(map(len, column)) for column in zip(table.columns, *table.rows, strict=False)]
    width = LINE_LETTERS
    while width > 16 and sum(min(width, letters) + 2 for letters in longest) > LINE_LETTERS:
        width -= 1
    return width


def _row(cells: Sequence[str], width: int) -> tuple[str, int]:
    """Return a row, and its height in lines."""
    texts, height = [], 1
    for cell in cells:
        # An interval stays on one line. `escape` turns its no-break space into a space again.
        cell = re.sub(r"(\[\S+,) ", "\\1\N{NO-BREAK SPACE}", cell)
        # Only a run of letters that is too long to be a word or an interval is cut.
        words = [len(word) for word in cell.split(" ") if len(word) <= 32]
        lines = textwrap.wrap(cell, max([width, *words]), break_on_hyphens=False)
        text = r"\\".join(map(escape, lines))
        if len(lines) > 1:
            text = r"\begin{tabular}[t]{@{}l@{}}" + text + r"\end{tabular}"
        texts.append(text)
        height = max(height, len(lines))
    return " & ".join(texts) + r" \\", height


def latex_text(table: Table) -> str:
    # Floats and not longtable, which a paper in two columns cannot use.
    width = _cell_width(table)
    room = max(10, PAGE_LINES - len(table.note) // 60)  # the note needs its lines too
    parts: list[list[str]] = [[]]
    used = 0
    for cells in table.rows:
        row, height = _row(cells, width)
        if used and used + height > room:
            parts.append([])
            used = 0
        parts[-1].append(row)
        used += height
    lines = [r"% \usepackage{booktabs,graphicx}"]
    for number, rows in enumerate(parts):
        title = f"{table.title} (continued)" if number else table.title
        lines += [
            r"\begin{table}",
            r"\centering",
            rf"\caption{{{escape(title)}}}\smallskip",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{'l' * len(table.columns)}}}",
            r"\toprule",
            _row(table.columns, width)[0],
            r"\midrule",
            *rows,
            r"\bottomrule",
            r"\end{tabular}}",
        ]
        if table.note and number == len(parts) - 1:
            lines.append(rf"\par\smallskip\raggedright\footnotesize {escape(table.note)}")
        lines.append(r"\end{table}")
    return "\n".join(lines) + "\n"
