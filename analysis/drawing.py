"""The look that all figures share: sized for a paper's page, in Okabe and Ito's colour-blind-safe palette."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from analysis.wording import amount

PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
GREY = "#777777"
WIDTH = 7.0  # inches
STYLE: Any = {
    "font.size": 8,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "lines.linewidth": 1.1,
    "lines.markersize": 3.5,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "text.parse_math": False,  # a `$` in an arm's name is a dollar sign
    "text.usetex": False,
}


class Drawn(NamedTuple):
    name: str
    caption: str
    png: bytes
    pdf: bytes


@contextmanager
def report_style() -> Iterator[None]:
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


def render(name: str, caption: str, figure: Figure) -> Drawn:
    png, pdf = io.BytesIO(), io.BytesIO()
    figure.savefig(png, format="png", dpi=300)
    figure.set_layout_engine("none")
    figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    return Drawn(name, caption, png.getvalue(), pdf.getvalue())


def shorten(text: str, width: int = 26) -> str:
    """Fit a user's text for an axis or a legend."""
    text = "".join(letter if letter.isprintable() else " " for letter in text)
    return text if len(text) <= width else text[: width - 1] + "…"


def log_x(panel: Axes, values: Sequence[float] = ()) -> None:
    """Make the x axis logarithmic. If the `values` on it are few, they are its ticks."""
    panel.set_xscale("log")
    low, high = panel.dataLim.intervalx
    panel.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 60 * low else (1,)))
    panel.xaxis.set_major_formatter(FuncFormatter(lambda value, _: amount(value)))
    panel.xaxis.set_minor_formatter(NullFormatter())
    if 0 < len(set(values)) <= 6:
        panel.set_xticks(sorted(set(values)))
        panel.minorticks_off()
