"""The errors that `hvdtrain evaluate` finds, as tables."""

from typing import Any

from hvdtrain.reporting.console import UNITS, table, thousandths

_GROUPS = {"heads": "Head", "files": "File", "config_types": "config_type", "elements": "Element"}


def errors_as_text(scores: dict[str, Any]) -> str:
    quantities = [name for name in UNITS if scores["worst"][name]]
    fields = [f"{name}_{kind}" for name in quantities for kind in ("mae", "rmse")]

    def row(title: str, record: dict[str, Any]) -> list[Any]:
        return [title or "(none)", f"{record['frames']:,}", *(thousandths(record[field]) for field in fields)]

    rows = [["", "frames", *(field.replace("_", " ") for field in fields)]]
    rows += [["", "", *(UNITS[field.split("_")[0]] for field in fields)], row("All", scores)]
    for kind, title in _GROUPS.items():
        if len(scores.get(kind, ())) > (kind != "heads"):  # of several heads, it matters which one was used
            rows += [[f"By {title.lower()}", *[""] * (1 + len(fields))]]
            rows += [row(f"  {name or '(none)'}", record) for name, record in scores[kind].items()]
    parts = [table(rows)]
    for name in quantities:
        worst = [[item["frame"], thousandths(item["rmse"]) or "not finite"] for item in scores["worst"][name][:5]]
        parts.append(table([[f"Worst frames by {name}", UNITS[name]], *worst]))
    return "\n\n".join(parts)
