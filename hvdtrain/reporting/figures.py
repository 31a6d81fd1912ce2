"""What the report's figures share: their style, their panels and their encoding."""

import io
import math
import string
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib as mpl
from matplotlib.figure import Figure
from PIL import Image as Bitmap

Image = tuple[bytes, float]  # a PNG, and its width in inches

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
    rows, columns = math.ceil(count / columns), min(count, columns)
    figure = Figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    all_axes = [figure.add_subplot(rows, columns, place + 1) for place in range(count)]
    for letter, axes in zip(string.ascii_lowercase, all_axes if count > 1 else (), strict=False):
        axes.set_title(letter, loc="left", fontweight="bold")
    return figure, all_axes


def image(figure: Figure) -> Image:
    """Sharp enough to print. A palette makes it a third of the size."""
    figure.savefig(full := io.BytesIO(), format="png", dpi=192)
    Bitmap.open(full).convert("RGB").quantize(128).save(small := io.BytesIO(), "png")
    return small.getvalue(), figure.get_figwidth()
