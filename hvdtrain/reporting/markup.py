"""The elements of an HTML page. All text is escaped here."""

import base64
from collections.abc import Sequence
from html import escape
from typing import Any

from hvdtrain.reporting.figures import Image

_MOST_ROWS = 120
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; max-width: 70rem; margin: 2rem auto; padding: 0 1rem; color: #222 }
h2 { margin: 2rem 0 .5rem; border-bottom: 1px solid #ddd } img { max-width: 100% } pre { overflow: auto }
figure { margin: 1rem 0 } figcaption { color: #555; font-size: 14px; max-width: 55rem }
table { border-collapse: collapse; margin: .7rem 2rem .7rem 0; display: inline-table }
td, th { padding: .15rem .7rem; text-align: right; white-space: pre-line } tr:nth-child(even) { background: #f4f6f8 }
td:first-child, th:first-child { text-align: left; overflow-wrap: anywhere }
.box { border-left: 5px solid #888; background: #f4f4f4; padding: .1rem 1rem; overflow-wrap: anywhere }
.good { border-color: #009e73; background: #eef8f4 } .bad { border-color: #d55e00; background: #fdf1e9 }
.caution { border-color: #e69f00; background: #fdf7e8; margin-bottom: .7rem }
"""
_PIXELS_PER_INCH = 96


def page(title: str, body: Sequence[str]) -> str:
    head = f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{escape(title)}</title><style>{_STYLE}</style>'
    top = f'<meta name="viewport" content="width=device-width"><h1>{escape(title)}</h1>'
    return "\n".join([head, top, *body, "</html>"])


def heading(text: str) -> str:
    return f"<h2>{escape(text)}</h2>"


def paragraph(text: str) -> str:
    return f"<p>{escape(text[0].upper() + text[1:])}</p>"


def box(tone: str, lead: str, text: str, items: Sequence[str] = ()) -> str:
    """Return a coloured box that opens with `lead` in bold. `tone` is good, bad, caution or empty."""
    entries = "".join(f"<li>{escape(item)}</li>" for item in items)
    listed = f"<ul>{entries}</ul>" if items else ""
    return f'<div class="box {tone}"><p><strong>{escape(lead)}</strong> {escape(text)}</p>{listed}</div>'


def folded(title: str, text: str) -> str:
    return f"<details><summary>{escape(title)}</summary><pre>{escape(text)}</pre></details>"


def table(head: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    """Return a table. A long one is cut short, and says how many rows it leaves out."""
    shown = list(rows[:_MOST_ROWS])
    if len(rows) > _MOST_ROWS:
        shown.append([f"and {len(rows) - _MOST_ROWS:,} more"])
    body = "".join(_row("td", cells) for cells in shown)
    return f"<table>{_row('th', head)}{body}</table>"


def _row(tag: str, cells: Sequence[Any]) -> str:
    texts = ["–" if cell is None else str(cell) for cell in cells]
    return "<tr>" + "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts) + "</tr>"


def figure(image: Image, caption: str) -> str:
    """Return a figure whose image is embedded in the page. The caption's first sentence is its alternative text."""
    source = f"data:image/png;base64,{base64.b64encode(image.png).decode()}"
    width = round(_PIXELS_PER_INCH * image.width)
    tag = f'<img alt="{escape(caption.partition(".")[0])}" width="{width}" src="{source}">'
    return f"<figure>{tag}<figcaption>{escape(caption)}</figcaption></figure>"
