"""report.html: one self-contained page from a run folder, which may be in use."""

from collections.abc import Iterator
from itertools import chain, product
from pathlib import Path
from typing import Any

from hvdtrain.evaluation.md_faults import Probes
from hvdtrain.models.saving import SavedModel
from hvdtrain.reporting import markup, md_trials, plots
from hvdtrain.reporting.console import UNITS, thousandths
from hvdtrain.reporting.model_info import explained_caveats
from hvdtrain.runtime.errors import InputError
from hvdtrain.runtime.files import write_atomically
from hvdtrain.runtime.text import read_text
from hvdtrain.training.folder.files import RunFolder

_CURVES = "Loss and errors by epoch. Training uses the weights of each step, and validation their moving average."


def write_report(folder: RunFolder, probes: Probes | str) -> Path:
    """Write the report into the run folder, and return its path. A text for `probes` says why there are none."""
    page = markup.page(folder.path.resolve().name, list(_body(folder, probes)))
    write_atomically(folder.path / "report.html", page.encode(errors="replace"))
    return folder.path / "report.html"


def _body(folder: RunFolder, probes: Probes | str) -> Iterator[str]:
    """Yield the HTML of the page's parts, from top to bottom."""
    status = folder.read_status()
    records = folder.read_metrics()
    details = folder.read_validation()
    reason = f": {status['reason']}" if status.get("reason") else ""
    state = f"{status.get('state')} after epoch {status.get('epoch')}, step {status.get('step')}{reason}"
    yield markup.paragraph(state)
    train = [record for record in records if record["split"] == "train"]
    if not train:
        yield markup.paragraph("No epoch has ended yet.")
        return

    caveats = _caveats(folder)
    yield md_trials.caveats_box(caveats, probes)
    yield md_trials.verdict(probes, has_caveats=bool(caveats))

    results = {f"train, epoch {train[-1]['epoch']}": train[-1]}
    if details:
        results[f"validation, epoch {details['epoch']} (the saved model)"] = details
    results |= {f"test, {record['file']}": record for record in records if record["split"] == "test"}
    yield _errors("", results)
    yield markup.heading("Learning curves") + markup.figure(plots.learning_curves(records), _CURVES)
    for head in dict.fromkeys(chain.from_iterable(map(_by_head, records))):
        yield _head_section(head, results, records)

    yield markup.heading("The saved model on the validation frames")
    yield from _validation(details)
    if isinstance(probes, Probes):
        yield from md_trials.sections(probes)
    yield markup.heading("Speed and balance")
    yield markup.figure(plots.speed(train), "Throughput, where the time went, and the balance between the ranks.")
    if folder.config.exists():
        yield markup.folded("Config", read_text(folder.config)[:100_000])


def _by_head(record: dict[str, Any]) -> dict[str, dict[str, Any]]:
    return record.get("heads", {})


def _head_section(head: str, results: dict[str, dict[str, Any]], records: plots.Records) -> str:
    """Return one head's table of errors and its learning curves."""
    errors = {title: result["heads"][head] for title, result in results.items() if head in _by_head(result)}
    head_records = [record | record["heads"][head] for record in records if head in _by_head(record)]
    curves = markup.figure(plots.learning_curves(head_records), _CURVES)
    return markup.heading(f"Head {head}") + _errors("", errors) + curves


def _caveats(folder: RunFolder) -> list[str]:
    try:
        model = SavedModel.read(folder.path, trust_code=True)  # a factory is named, and never imported
    except InputError:  # the verdict says why there is no model
        return []
    return [caveat["text"] for caveat in explained_caveats(model.recipe)]


def _validation(details: dict[str, Any]) -> Iterator[str]:
    """Yield the saved model's parity plots, its errors by group and its worst frames."""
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
    """Return a table with a row for each group, and a column for each error that some group has."""
    headings = {}
    for name, measure in product(UNITS, ("mae", "rmse")):
        field = f"{name}_{measure}"
        if any(group.get(field) is not None for group in groups.values()):
            headings[field] = f"{name} {measure.upper()}\n{UNITS[name]}"
    rows = []
    for name, group in groups.items():
        errors = [thousandths(group[field]) for field in headings]
        rows.append([name or "(none)", f"{group['frames']:,}", *errors])
    return markup.table([title, "frames", *headings.values()], rows)
