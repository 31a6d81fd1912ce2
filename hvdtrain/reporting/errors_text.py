"""The errors that `hvdtrain evaluate` finds, as tables."""

from itertools import product
from typing import Any

from hvdtrain.reporting.console import UNITS, table, thousandths

_GROUPS = {"heads": "Head", "files": "File", "config_types": "config_type", "elements": "Element"}
_MOST_FRAMES_NAMED = 5


def errors_as_text(scores: dict[str, Any]) -> str:
    """Return a table of the errors by group, and for each labelled quantity a table of its worst frames."""
    quantities = [name for name in UNITS if scores["worst"][name]]
    tables = [_error_table(scores, quantities)]
    tables += [_worst_frames(name, scores["worst"][name]) for name in quantities]
    return "\n\n".join(tables)


def _error_table(scores: dict[str, Any], quantities: list[str]) -> str:
    columns = list(product(quantities, ("mae", "rmse")))

    def row(title: str, record: dict[str, Any]) -> list[Any]:
        errors = [thousandths(record[f"{name}_{measure}"]) for name, measure in columns]
        return [title, f"{record['frames']:,}", *errors]

    rows = [
        ["", "frames", *(f"{name} {measure}".replace("_", " ") for name, measure in columns)],
        ["", "", *(UNITS[name] for name, _ in columns)],
        row("All", scores),
    ]
    for grouping, title in _GROUPS.items():
        groups = scores.get(grouping, {})
        fewest = 1 if grouping == "heads" else 2  # of a model's several heads, it matters which one was used
        if len(groups) >= fewest:
            rows.append([f"By {title.lower()}", "", *[""] * len(columns)])
            rows += [row(f"  {name or '(none)'}", record) for name, record in groups.items()]
    return table(rows)


def _worst_frames(name: str, worst: list[dict[str, Any]]) -> str:
    rows = [[item["frame"], thousandths(item["rmse"]) or "not finite"] for item in worst[:_MOST_FRAMES_NAMED]]
    return table([[f"Worst frames by {name}", UNITS[name]], *rows])
