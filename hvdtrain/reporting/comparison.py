"""The output of `hvdtrain compare`."""

import json
import logging
from collections.abc import Sequence
from functools import reduce
from pathlib import Path
from typing import Any

from hvdtrain.config.loading import all_keys, is_section
from hvdtrain.config.yaml_reader import read_yaml
from hvdtrain.reporting.console import UNITS, table, thousandths
from hvdtrain.runtime.text import USER_TEXT
from hvdtrain.training.folder.files import RunFolder

log = logging.getLogger(__name__)

_WIDEST_SETTING = 40


def compare(folders: Sequence[Path]) -> dict[str, Any]:
    runs = [_run(RunFolder(folder)) for folder in folders]
    settings = [run["settings"] for run in runs]
    keys = dict.fromkeys(key for own in settings for key in own if key != "output")
    differing = [key for key in keys if any(own.get(key) != settings[0].get(key) for own in settings)]
    same_validation = len({_validation_frames(run) for run in runs if run["validation"]}) <= 1
    if not same_validation:
        log.warning("The runs may have other validation frames, and their errors cannot be ranked if so.")
    shown = [run | {"settings": {key: run["settings"].get(key) for key in differing}} for run in runs]
    return {"differing": differing, "same_validation": same_validation, "runs": shown}


def comparison_as_text(comparison: dict[str, Any]) -> str:
    """A column for each run, since there are more things to say than runs."""
    runs = comparison["runs"]
    rows = [["", *(run["run"] for run in runs)]]
    rows += [[key, *(_brief(run["settings"][key]) for run in runs)] for key in comparison["differing"]]
    rows += [["state", *(run["state"] for run in runs)], ["epochs done", *(run["epoch"] for run in runs)]]
    rows += [["minutes", *(f"{run['seconds'] / 60:.1f}" for run in runs)]]
    validation = "validation" if comparison["same_validation"] else "each run's own validation frames (not comparable)"
    results = {validation: [run["validation"] for run in runs]}
    results |= {file: [other["test"].get(file) for other in runs] for run in runs for file in run["test"]}
    for title, records in results.items():
        errors = {name: [record and record.get(f"{name}_rmse") for record in records] for name in UNITS}
        lines = [[f"  {n}, {UNITS[n]}", *map(thousandths, own)] for n, own in errors.items() if set(own) != {None}]
        rows += [[f"RMSE on {title}", *[""] * len(runs)], *lines] if lines else []
    return table(rows)


def _run(folder: RunFolder) -> dict[str, Any]:
    status = folder.require_status()
    config = read_yaml(folder.config.read_text(USER_TEXT), str(folder.config))[0] if folder.config.exists() else {}
    paths = (path for path, field in all_keys() if not is_section(field))
    return {
        "run": str(folder.path),
        "state": status.get("state"),
        "epoch": status.get("epoch"),
        "seconds": sum(record.get("seconds", 0) for record in folder.read_metrics()),
        "settings": {".".join(path): reduce(_member, path, config) for path in paths},
    } | folder.read_errors()


def _member(section: Any, key: str) -> Any:
    return section.get(key) if isinstance(section, dict) else None


def _validation_frames(run: dict[str, Any]) -> str:
    """All that decides them."""
    own = run["settings"]
    keys = ["data.validation"]
    if not isinstance(own["data.validation"], list):
        keys += ["data.train", "data.split_seed", *["seed"] * (own["data.split_seed"] is None)]
    return json.dumps([run["validation"]["frames"], *(own[key] for key in keys)])


def _brief(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False).replace('"', "")
    return text if len(text) <= _WIDEST_SETTING else "…" + text[1 - _WIDEST_SETTING :]
