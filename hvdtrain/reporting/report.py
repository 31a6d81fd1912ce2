"""report.html: one self-contained page from a run folder, which may be in use."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hvdtrain.evaluation.md_faults import Probes
from hvdtrain.models.saving import SavedModel
from hvdtrain.reporting import markup, plots, stability
from hvdtrain.reporting.console import UNITS, thousandths
from hvdtrain.reporting.model_info import explained_caveats
from hvdtrain.runtime.errors import InputError
from hvdtrain.runtime.files import write_atomically
from hvdtrain.runtime.text import USER_TEXT
from hvdtrain.training.folder.files import RunFolder

_CURVES = "Loss and errors by epoch. Training uses the weights of each step, and validation their moving average."


def write_report(folder: RunFolder, probes: Probes | str) -> Path:
    """In place of `probes` there may be the reason why there are none."""
    page = markup.page(folder.path.resolve().name, list(_body(folder, probes)))
    write_atomically(folder.path / "report.html", page.encode(errors="replace"))
    return folder.path / "report.html"


def _body(folder: RunFolder, probes: Probes | str) -> Iterator[str]:
    status, records, details = folder.read_status(), folder.read_metrics(), folder.read_validation()
    reason = f": {status['reason']}" if status.get("reason") else ""
    yield markup.paragraph(
        f"{status.get('state')} after epoch {status.get('epoch')}, step {status.get('step')}{reason}"
    )
    train = [record for record in records if record["split"] == "train"]
    if not train:
        yield markup.paragraph("No epoch has ended yet.")
        return
    caveats = _caveats(folder)
    yield stability.caveats_box(caveats, probes)
    yield stability.verdict(probes, bool(caveats))
    results = {f"train, epoch {train[-1]['epoch']}": train[-1]}
    results |= {f"validation, epoch {details['epoch']} (the saved model)": details} if details else {}
    results |= {f"test, {r['file']}": r for r in records if r["split"] == "test"}
    yield _errors("", results)
    yield markup.heading("Learning curves") + markup.figure(plots.learning_curves(records), _CURVES)
    for head in dict.fromkeys(head for record in records for head in record.get("heads", ())):
        own = {label: result["heads"][head] for label, result in results.items() if head in result.get("heads", ())}
        curves = plots.learning_curves([r | r["heads"][head] for r in records if head in r.get("heads", ())])
        yield markup.heading(f"Head {head}") + _errors("", own) + markup.figure(curves, _CURVES)
    yield markup.heading("The saved model on the validation frames")
    yield from _validation(details)
    yield from stability.sections(probes) if isinstance(probes, Probes) else ()
    yield markup.heading("Speed and balance")
    yield markup.figure(plots.speed(train), "Throughput, where the time went, and the balance between the ranks.")
    if folder.config.exists():
        yield markup.folded("Config", folder.config.read_text(USER_TEXT)[:100_000])


def _caveats(folder: RunFolder) -> list[str]:
    try:
        model = SavedModel.read(folder.path, trust_code=True)  # a factory is named, and never imported
    except InputError:  # the verdict says why there is no model
        return []
    return [caveat["text"] for caveat in explained_caveats(model.recipe)]


def _validation(details: dict[str, Any]) -> Iterator[str]:
    if not details:
        yield markup.paragraph("This run has no validation results. `hvdtrain evaluate` gives the errors on any file.")
        return
    yield markup.figure(
        plots.parity(details), "Predictions against labels. The points are a sample; the RMSE is of all."
    )
    yield _errors("Element", details["elements"]) + _errors("config_type", details["config_types"])
    yield markup.heading("Worst frames")
    for name, worst in details["worst"].items():
        rows = [[item["frame"], thousandths(item["rmse"]) or "not finite"] for item in worst]
        yield markup.table([f"By {name}", f"RMSE\n{UNITS[name]}"], rows) if rows else ""


def _errors(title: str, groups: dict[str, dict[str, Any]]) -> str:
    kinds = [(name, kind) for name in UNITS for kind in ("mae", "rmse")]
    kinds = [(name, kind) for name, kind in kinds if any(g.get(f"{name}_{kind}") is not None for g in groups.values())]
    rows = [
        [label or "(none)", f"{group['frames']:,}", *(thousandths(group[f"{name}_{kind}"]) for name, kind in kinds)]
        for label, group in groups.items()
    ]
    return markup.table([title, "frames", *(f"{name} {kind.upper()}\n{UNITS[name]}" for name, kind in kinds)], rows)
