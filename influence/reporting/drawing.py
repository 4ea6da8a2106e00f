"""Shared matplotlib helpers: the style, rendering to bytes, and labels that are safe to draw."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import matplotlib.style
from matplotlib import font_manager
from matplotlib.figure import Figure

TEXT_COLOR = "#1f2933"
MUTED_COLOR = "#66727f"
FAINT_COLOR = "#d5dbe1"
# Okabe and Ito's colors, which color-blind readers can tell apart.
PALETTE = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
FONT = "DejaVu Sans"  # bundled with matplotlib
STYLE = {
    "font.family": FONT,
    "font.size": 10,
    "text.parse_math": False,
    "text.color": TEXT_COLOR,
    "axes.labelcolor": TEXT_COLOR,
    "axes.edgecolor": MUTED_COLOR,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 11,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e9edf0",
    "xtick.color": MUTED_COLOR,
    "ytick.color": MUTED_COLOR,
    "figure.titlesize": 11,
    "figure.constrained_layout.h_pad": 0.07,
    "legend.frameon": False,
    "legend.fontsize": 9,
    "svg.hashsalt": "influence",  # so that the same figure gives the same file
}
SCREEN_DPI = 96  # CSS pixels per inch
METADATA_BY_FORMAT = {"png": {}, "svg": {"Date": None}, "pdf": {"CreationDate": None}}


class NotebookFigure(Figure):
    """A figure that a notebook shows even if pyplot, which registers the usual display hook, was never used."""

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        return render_figure(self, "png"), {"width": round(self.get_figwidth() * SCREEN_DPI)}


@contextmanager
def create_figure(width: float, height: float) -> Iterator[Any]:
    """Yield a figure, sized in inches. Draw it inside the block, which overrides the user's rcParams."""
    with matplotlib.style.context(["default", STYLE]):
        yield NotebookFigure((width, height), layout="constrained")


def render_figure(figure: Any, image_format: str) -> bytes:
    """Return the figure as a png, svg or pdf file without a timestamp."""
    buffer = io.BytesIO()
    with matplotlib.style.context(["default", STYLE]):
        figure.savefig(buffer, format=image_format, dpi=160, metadata=METADATA_BY_FORMAT[image_format])
    return buffer.getvalue()


def get_color(index: int) -> str:
    return PALETTE[index % len(PALETTE)]


def format_label(text: str, max_length: int = 28) -> str:
    """Return `text` with characters that the font lacks escaped, and its middle elided if it is too long."""
    code_points = _get_font_code_points()
    label = "".join(
        char if char.isprintable() and ord(char) in code_points else char.encode("unicode_escape").decode()
        for char in text
    )
    if len(label) <= max_length:
        return label
    return f"{label[: max_length // 2]}…{label[-((max_length - 1) // 2) :]}"


@cache
def _get_font_code_points() -> frozenset[int]:
    return frozenset(font_manager.get_font(font_manager.findfont(FONT)).get_charmap())
