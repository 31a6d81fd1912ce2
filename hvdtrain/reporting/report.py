"""report.html: one self-contained page from a run folder, which may be in use."""

import base64
from collections.abc import Iterator, Sequence
from html import escape
from pathlib import Path
from typing import Any

from hvdtrain.reporting import plots
from hvdtrain.reporting.console import UNITS, thousandths
from hvdtrain.runtime.errors import InputError
from hvdtrain.runtime.files import write_atomically
from hvdtrain.runtime.text import USER_TEXT
from hvdtrain.training.run_folder import RunFolder

_MOST_ROWS = 120
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; max-width: 70rem; margin: 2rem auto; padding: 0 1rem; color: #222 }
h2 { margin: 2rem 0 .5rem; border-bottom: 1px solid #ddd } img { max-width: 100%; max-height: 19rem }
table { border-collapse: collapse; margin: .7rem 2rem .7rem 0; display: inline-table }
td, th { padding: .15rem .7rem; text-align: right; white-space: pre-line } tr:nth-child(even) { background: #f4f6f8 }
td:first-child, th:first-child { text-align: left; overflow-wrap: anywhere } pre { overflow: auto }
"""


def write_report(folder: Path) -> Path:
    if not (status := RunFolder(folder).read_status()):
        raise InputError(f"{folder} is no run folder: it has no status.json. Give the `output` of a config.")
    title = escape(folder.resolve().name)
    page = [
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{title}</title><style>{_STYLE}</style>',
        f'<meta name="viewport" content="width=device-width"><h1>{title}</h1>',
        *_body(RunFolder(folder), status),
        "</html>",
    ]
    write_atomically(folder / "report.html", "\n".join(page).encode(errors="replace"))
    return folder / "report.html"


def _body(folder: RunFolder, status: dict[str, Any]) -> Iterator[str]:
    reason = f": {status['reason']}" if status.get("reason") else ""
    yield _paragraph(f"{status.get('state')} after epoch {status.get('epoch')}, step {status.get('step')}{reason}")
    records, details = folder.read_metrics(), folder.read_validation()
    train = [record for record in records if record["split"] == "train"]
    if not train:
        yield _paragraph("No epoch has ended yet.")
        return
    results = {f"train, epoch {train[-1]['epoch']}": train[-1]}
    results |= {f"validation, epoch {details['epoch']} (the saved model)": details} if details else {}
    results |= {f"test, {r['file']}": r for r in records if r["split"] == "test"}
    yield _errors("", results)
    yield "<h2>Learning curves</h2>" + _image(plots.learning_curves(records), "Loss and errors by epoch")
    for head in dict.fromkeys(head for record in records for head in record.get("heads", ())):
        own = {label: result["heads"][head] for label, result in results.items() if head in result.get("heads", ())}
        curves = plots.learning_curves([r | r["heads"][head] for r in records if head in r.get("heads", ())])
        yield f"<h2>Head {escape(head)}</h2>{_errors('', own)}<br>{_image(curves, 'Loss and errors of this head')}"
    yield "<h2>The saved model on the validation frames</h2>"
    if details:
        yield _image(plots.parity(details["parity"]), "Predictions against labels, for a sample of the frames") + "<br>"
        yield _errors("Element", details["elements"]) + _errors("config_type", details["config_types"])
        yield "<h2>Worst frames</h2>"
        for name, worst in details["worst"].items():
            rows = [[item["frame"], thousandths(item["rmse"]) or "not finite"] for item in worst]
            yield _table([f"By {name}", f"RMSE\n{UNITS[name]}"], rows) if rows else ""
    else:
        yield _paragraph("This run has no validation results. `hvdtrain evaluate` gives the errors on any file.")
    yield "<h2>Speed and balance</h2>" + _image(plots.speed(train), "Throughput, shares of the time, and balance")
    if folder.config.exists():
        text = escape(folder.config.read_text(USER_TEXT)[:100_000])
        yield f"<details><summary>Config</summary><pre>{text}</pre></details>"


def _errors(title: str, groups: dict[str, dict[str, Any]]) -> str:
    kinds = [(name, kind) for name in UNITS for kind in ("mae", "rmse")]
    kinds = [(name, kind) for name, kind in kinds if any(g.get(f"{name}_{kind}") is not None for g in groups.values())]
    rows = [
        [label or "(none)", f"{group['frames']:,}", *(thousandths(group[f"{name}_{kind}"]) for name, kind in kinds)]
        for label, group in groups.items()
    ]
    return _table([title, "frames", *(f"{name} {kind.upper()}\n{UNITS[name]}" for name, kind in kinds)], rows)


def _table(head: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    def row(tag: str, cells: Sequence[Any]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape('–' if c is None else str(c))}</{tag}>" for c in cells) + "</tr>"

    more = [[f"and {len(rows) - _MOST_ROWS:,} more"]] if len(rows) > _MOST_ROWS else []
    return f"<table>{row('th', head)}{''.join(row('td', cells) for cells in [*rows[:_MOST_ROWS], *more])}</table>"


def _paragraph(text: str) -> str:
    return f"<p>{escape(text[0].upper() + text[1:])}</p>"


def _image(png: bytes, description: str) -> str:
    return f'<img alt="{description}" src="data:image/png;base64,{base64.b64encode(png).decode()}">'
