"""What the report's figures share: their style, their panels and their encoding."""

import io
import math
import string
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import matplotlib as mpl
from matplotlib.figure import Figure
from PIL import Image as Bitmap


class Image(NamedTuple):
    """A figure that is ready for the page."""

    png: bytes
    width: float  # inches


# Okabe and Ito's, which readers with any colour vision can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00")
_STYLE: Any = {
    "axes.prop_cycle": f"cycler(color={_COLOURS})",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10,
    "axes.formatter.useoffset": False,  # total energies are large, and an offset is easily misread
    "font.size": 9,
    "legend.frameon": False,
    "lines.linewidth": 1.4,
    "text.parse_math": False,  # a user's text may hold dollar signs
}


@contextmanager
def style() -> Iterator[None]:
    with mpl.rc_context(_STYLE):
        yield


def panels(count: int, size: tuple[float, float] = (2.8, 2.6), columns: int = 4) -> tuple[Figure, list[Any]]:
    """Return a figure and its `count` axes, each of `size` inches. Several get the letters a, b and so on."""
    rows = math.ceil(count / columns)
    columns = min(count, columns)
    figure = Figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    all_axes = [figure.add_subplot(rows, columns, place + 1) for place in range(count)]
    if count > 1:
        for letter, axes in zip(string.ascii_lowercase, all_axes, strict=False):
            axes.set_title(letter, loc="left", fontweight="bold")
    return figure, all_axes


def image(figure: Figure) -> Image:
    """Return a figure as a PNG that is sharp enough to print."""
    full_colour = io.BytesIO()
    figure.savefig(full_colour, format="png", dpi=192)
    with_palette = io.BytesIO()  # a third of the size
    Bitmap.open(full_colour).convert("RGB").quantize(128).save(with_palette, "png")
    return Image(with_palette.getvalue(), figure.get_figwidth())
