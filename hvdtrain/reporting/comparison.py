"""The output of `hvdtrain compare`."""

import json
import logging
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from hvdtrain.config.loading import all_keys, is_section
from hvdtrain.config.yaml_reader import read_yaml
from hvdtrain.reporting.console import UNITS, table, thousandths
from hvdtrain.runtime.text import read_text
from hvdtrain.training.folder.files import RunFolder

log = logging.getLogger(__name__)

_WIDEST_SETTING = 40


def compare(folders: Sequence[Path]) -> dict[str, Any]:
    """Return each run's state and errors, with the settings in which the runs differ, as JSON."""
    runs = [_describe_run(RunFolder(folder)) for folder in folders]
    differing = [key for key in _setting_keys() if key != "output" and _differ_in(runs, key)]
    same_validation = len({_validation_frames(run) for run in runs if run["validation"]}) <= 1
    if not same_validation:
        log.warning("The runs may have other validation frames, and their errors cannot be ranked if so.")
    for run in runs:
        run["settings"] = {key: run["settings"][key] for key in differing}
    return {"differing": differing, "same_validation": same_validation, "runs": runs}


def comparison_as_text(comparison: dict[str, Any]) -> str:
    """Return a comparison as a table with a column for each run, since there are more things to say than runs."""
    runs = comparison["runs"]
    rows = [["", *(run["run"] for run in runs)]]
    for key in comparison["differing"]:
        rows.append([key, *(_brief(run["settings"][key]) for run in runs)])
    rows.append(["state", *(run["state"] for run in runs)])
    rows.append(["epochs done", *(run["epoch"] for run in runs)])
    rows.append(["minutes", *(f"{run['seconds'] / 60:.1f}" for run in runs)])

    title = "validation" if comparison["same_validation"] else "each run's own validation frames (not comparable)"
    rows += _error_rows(title, [run["validation"] for run in runs])
    for file in dict.fromkeys(chain.from_iterable(run["test"] for run in runs)):
        rows += _error_rows(file, [run["test"].get(file) for run in runs])
    return table(rows)


def _error_rows(title: str, records: Sequence[dict[str, Any] | None]) -> list[list[Any]]:
    """Return a heading and a row for each RMSE that some run has, or no rows if there is none."""
    rows: list[list[Any]] = []
    for name, unit in UNITS.items():
        errors = [record.get(f"{name}_rmse") if record else None for record in records]
        if any(error is not None for error in errors):
            rows.append([f"  {name}, {unit}", *map(thousandths, errors)])
    if not rows:
        return []
    return [[f"RMSE on {title}", *[""] * len(records)], *rows]


def _describe_run(folder: RunFolder) -> dict[str, Any]:
    status = folder.require_status()
    config: dict[str, Any] = {}
    if folder.config.exists():
        config, _ = read_yaml(read_text(folder.config), str(folder.config))
    return {
        "run": str(folder.path),
        "state": status.get("state"),
        "epoch": status.get("epoch"),
        "seconds": sum(record.get("seconds", 0) for record in folder.read_metrics()),
        "settings": {key: _setting(config, key) for key in _setting_keys()},
    } | folder.read_errors()


def _setting_keys() -> list[str]:
    return [".".join(path) for path, field in all_keys() if not is_section(field)]


def _setting(config: Any, key: str) -> Any:
    """Return the value of a dotted key in a run's config, or None if it has none."""
    value = config
    for name in key.split("."):
        if not isinstance(value, dict):
            return None
        value = value.get(name)
    return value


def _differ_in(runs: Sequence[dict[str, Any]], key: str) -> bool:
    return any(run["settings"][key] != runs[0]["settings"][key] for run in runs)


def _validation_frames(run: dict[str, Any]) -> str:
    """Return a text that is equal for two runs with the same validation frames, made of all that decides them."""
    settings = run["settings"]
    keys = ["data.validation"]
    if not isinstance(settings["data.validation"], list):
        keys += ["data.train", "data.split_seed"]
        if settings["data.split_seed"] is None:
            keys.append("seed")
    return json.dumps([run["validation"]["frames"], *(settings[key] for key in keys)])


def _brief(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False).replace('"', "")
    return text if len(text) <= _WIDEST_SETTING else "…" + text[1 - _WIDEST_SETTING :]
